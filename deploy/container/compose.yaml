# One node on this host. In this folder, with POTLUCK_API_KEY in the environment or in .env:
#   docker compose up --detach                                           on the CPU
#   docker compose -f compose.yaml -f compose.cuda.yaml up --detach      NVIDIA
#   docker compose -f compose.yaml -f compose.vulkan.yaml up --detach    AMD or Intel
name: potluck

services:
  potluck:
    image: potluck:cpu
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
      args:
        VARIANT: cpu
        EXTRAS:
        TORCH_INDEX:
    environment:
      POTLUCK_API_KEY: ${POTLUCK_API_KEY:?choose the key that clients must send}
      POTLUCK_NAME: ${POTLUCK_NAME:-container}
      # Multicast doesn't leave Docker's network.
      POTLUCK_NO_DISCOVERY: "1"
      # These are passed on if they are set. Other machines need this host's address to advertise.
      POTLUCK_ADVERTISE:
      POTLUCK_JOIN:
      POTLUCK_SECRET:
      POTLUCK_PEER:
      POTLUCK_LOAD:
      POTLUCK_MEMORY:
      HF_TOKEN:
    ports:
      - ${API_ADDRESS:-127.0.0.1}:8373:8373
      - 8374:8374
    volumes:
      - data:/data
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the 25 s for which a node lets requests finish.
    stop_grace_period: 40s
    restart: unless-stopped

volumes:
  data:
