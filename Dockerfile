# docker buildx build --platform linux/amd64,linux/arm64 .
FROM rust:1.95-alpine AS build
RUN apk add --no-cache musl-dev ca-certificates
WORKDIR /source
COPY . .
ARG JOINER_COMMIT=unknown
RUN cargo build --locked --release -p joiner -p joiner-aws && strip target/release/joiner target/release/joiner-aws

# The binaries are static and write no file, so nothing else is needed.
FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/joiner /source/target/release/joiner-aws /usr/local/bin/
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["joiner-aws"]
