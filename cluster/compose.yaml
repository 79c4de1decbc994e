# A cluster on one machine, with TLS. In this folder:
#   ./make-certs.sh certs && mkdir -p data && export DSINK_USER=$(id -u):$(id -g)
#   docker compose up --detach --scale worker=4        # add --profile gpu, before `up`, for a GPU worker
#   docker compose run --rm dsink submit images.npy -o out.zarr --cluster tls://scheduler:8786
# Inputs and stores are in ./data. No port is published.
name: dsink

x-dsink: &dsink
  image: dsink:cpu
  build: { context: .., dockerfile: cluster/Dockerfile, target: cpu }
  user: ${DSINK_USER:-1000:1000}
  init: true
  volumes:
    - ./certs:/certs:ro
    - ./data:/data
  env_file: tls.env
  environment: # for stores on S3; passed on only if they are set
    - AWS_ACCESS_KEY_ID
    - AWS_SECRET_ACCESS_KEY
    - AWS_SESSION_TOKEN
    - AWS_REGION
    - AWS_DEFAULT_REGION
    - AWS_ENDPOINT_URL

services:
  scheduler:
    <<: *dsink
    command: dask scheduler --protocol tls --port 8786 --no-dashboard --dashboard-address 127.0.0.1:8787
    restart: unless-stopped

  worker:
    <<: *dsink
    command: &worker dask worker tls://scheduler:8786 --nthreads 2 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0
    depends_on: [scheduler]
    restart: unless-stopped

  gpu-worker:
    <<: *dsink
    image: dsink:cuda
    build: { context: .., dockerfile: cluster/Dockerfile, target: cuda }
    command: *worker
    depends_on: [scheduler]
    restart: unless-stopped
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: 1, capabilities: [gpu] }

  dsink:
    <<: *dsink
    entrypoint: [dsink]
    profiles: [client]
