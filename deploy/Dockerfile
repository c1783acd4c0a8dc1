# From the repository's root: docker build -f deploy/Dockerfile -t stream-rita:0.1.0 .
FROM python:3.13.14-slim-trixie AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY stream_rita stream_rita
RUN python -m venv --without-pip /opt/stream-rita \
    && python -m pip --python /opt/stream-rita/bin/python install --no-cache-dir ".[avro]"

FROM python:3.13.14-slim-trixie
COPY --from=build /opt/stream-rita /opt/stream-rita
ENV PATH="/opt/stream-rita/bin:$PATH" PYTHONUNBUFFERED=1
# Every command looks for rita.toml in the working directory.
WORKDIR /etc/stream-rita
USER 10001:10001
EXPOSE 8016 9464
ENTRYPOINT ["stream-rita"]
CMD ["worker", "--host", "0.0.0.0", "--port", "9464"]
