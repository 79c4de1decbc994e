"""Adding rows to a finished matrix."""

from dsink.api.inputs import collection
from dsink.api.options import ExtendRequest, takes
from dsink.api.results.matrix import Result
from dsink.api.run import running
from dsink.errors import InputError, warn
from dsink.problem.matrix import require_pair_memory
from dsink.storage.extension import add_rows, fingerprint
from dsink.storage.files import files_at
from dsink.storage.lease import lease
from dsink.storage.store import Store


@takes(ExtendRequest)
def extend(request: ExtendRequest) -> Result:
    """Add rows to a finished matrix, and solve only the new pairs, with the store's cost and reg.

    A collection against itself gains rows and columns; against a second one it gains rows. The old values stay
    as they are, whenever this is stopped. The same call again, or `resume`, finishes it and adds nothing twice.
    """
    files = files_at(request.store)
    if Store.open(files).manifest.kind != "matrix":
        raise InputError(
            f"{files.url} holds neighbours, and only a matrix can be extended; search the larger collection"
        )
    with running(request) as runner, lease(files) as token:
        store = Store.open(files)
        rows, spec = store.inputs.ground().place(collection(request.new, "new", request.ids)), store.inputs.spec()
        require_pair_memory(spec, rows, rows)
        spec.require_totals(rows)
        if fingerprint(rows) in store.manifest.extensions:
            warn(f"these rows are already in {files.url}, and are not added again")
        else:
            if rows.ids is not None and "x_ids" not in store.manifest.hashes:
                warn(f"{files.url} numbers its rows, so the new ids are not kept")
            store = add_rows(store, rows)
        return Result(runner.finish(store, token))
