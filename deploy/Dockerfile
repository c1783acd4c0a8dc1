# From the repository's root: docker build -f deploy/Dockerfile -t stream-rita:0.2.0 .
# With `--target tools`, it builds a larger image that can also read and write data files.
FROM python:3.13.14-slim-trixie AS build
ARG EXTRAS=avro,protobuf
WORKDIR /source
COPY pyproject.toml README.md ./
COPY stream_rita stream_rita
# py-rattler only installs the demo's servers.
RUN python -m venv --without-pip /opt/stream-rita \
    && python -m pip --python /opt/stream-rita/bin/python install --no-cache-dir ".[$EXTRAS]" \
    && python -m pip --python /opt/stream-rita/bin/python uninstall --yes py-rattler

FROM build AS build-services
RUN python -m pip --python /opt/stream-rita/bin/python uninstall --yes duckdb

FROM python:3.13.14-slim-trixie AS base
ENV PATH="/opt/stream-rita/bin:$PATH" PYTHONUNBUFFERED=1
# Every command looks for rita.toml in the working directory.
WORKDIR /etc/stream-rita
USER 10001:10001
EXPOSE 8016 8017 9464
ENTRYPOINT ["stream-rita"]
CMD ["worker", "--host", "0.0.0.0", "--port", "9464"]

FROM base AS tools
# The user has no home directory.
ENV MPLCONFIGDIR=/tmp/matplotlib
COPY --from=build /opt/stream-rita /opt/stream-rita

FROM base AS services
COPY --from=build-services /opt/stream-rita /opt/stream-rita
