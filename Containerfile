# podman build --build-arg LARDER_COMMIT="$(git rev-parse HEAD)" -t wasm-larder:0.1.0 .
# With docker, add -f Containerfile.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
ARG LARDER_COMMIT
RUN cargo build --release --locked && scripts/image-root target/release/larder /image
# What came from Debian, for vulnerability scanners and for its licences.
RUN mkdir -p /image/var/lib/dpkg/status.d && \
    for package in libc6 libgcc-s1 ca-certificates; do \
      dpkg-query --status "$package" >"/image/var/lib/dpkg/status.d/$package" && \
      install -D -m 644 "/usr/share/doc/$package/copyright" "/image/usr/share/doc/$package/copyright" || exit; \
    done && \
    install -m 644 /etc/os-release /image/etc/os-release

FROM scratch
COPY --from=build /image/ /
COPY --from=build --chown=65532:65532 /image/var/cache/larder /var/cache/larder
ARG LARDER_COMMIT
LABEL org.opencontainers.image.title=wasm-larder \
      org.opencontainers.image.description="Gets Wasm plugins from OCI registries to a proxy" \
      org.opencontainers.image.licenses=Apache-2.0 \
      org.opencontainers.image.revision=$LARDER_COMMIT
# cacheDir is /var/cache/larder then, unless a configuration says otherwise.
ENV PATH=/usr/local/bin XDG_CACHE_HOME=/var/cache
# A number, so that kubelet can see that it is not root.
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/larder"]
CMD ["serve"]
