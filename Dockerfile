ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
# "[cuda]" adds NVIDIA's libraries.
ARG EXTRAS=""
# Any value adds the HEIC decoder, as the extra "[heic]" does.
ARG HEIC=""
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY service service
COPY training training
COPY models models
RUN python3 -m venv /opt/so2net \
    && /opt/so2net/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS}" \
    && if [ -n "${HEIC}" ]; then /opt/so2net/bin/pip install --no-cache-dir --constraint constraints.txt ".[heic]"; fi \
    && case "${EXTRAS}" in *cuda*) ;; *) find /opt/so2net -name 'libonnxruntime_providers_cuda.so' -delete ;; esac

FROM ${BASE}
COPY --from=build /opt/so2net /opt/so2net
ENV PATH=/opt/so2net/bin:${PATH} PYTHONUNBUFFERED=1 SO2NET_HOST=0.0.0.0
USER 65532:65532
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.getenv('SO2NET_PORT') or 8000)); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["so2net"]
CMD ["serve"]
