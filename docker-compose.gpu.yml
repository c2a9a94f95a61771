# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  so2net:
    build:
      args:
        EXTRAS: "[cuda]"
    image: so2net:cuda
    gpus: all
    environment:
      - SO2NET_DEVICE=cuda
