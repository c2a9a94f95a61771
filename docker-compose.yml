# Compose cannot ask for a GPU only if there is one. To use one, add: -f docker-compose.gpu.yml
services:
  so2net:
    build:
      context: .
      args:
        HEIC: ${HEIC:-} # HEIC=1 adds the HEIC decoder.
    image: so2net:cpu
    pull_policy: build
    ports:
      - "${PUBLISH:-127.0.0.1:8000}:8000"
    environment: # Passed on only where they are set. PUBLISH replaces SO2NET_HOST and SO2NET_PORT.
      - SO2NET_ACCESS_LOG
      - SO2NET_API_KEY
      - SO2NET_CORS_ORIGINS
      - SO2NET_DEFAULT_MODEL
      - SO2NET_DEVICE
      - SO2NET_MAX_BODY_MIB
      - SO2NET_MAX_HELD_MIB
      - SO2NET_MAX_IMAGES
      - SO2NET_MAX_JSON_MIB
      - SO2NET_MAX_MEGAPIXELS
      - SO2NET_MAX_REQUESTS
      - SO2NET_METRICS_PORT
      - SO2NET_MODELS
      - SO2NET_SHUTDOWN_SECONDS
      - SO2NET_STALL_SECONDS
      - SO2NET_WATCH
      - SO2NET_WORKERS
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    stop_grace_period: 60s
    restart: unless-stopped
