# docker build -t geminga .
FROM --platform=$BUILDPLATFORM golang:1.26.8 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
# The binary is the release's own. A new volume takes its owner from the empty folder that it is mounted on.
RUN go run ./deploy/release -out /dist "linux/$TARGETARCH" \
 && tar -xzf /dist/geminga-*.tar.gz --strip-components=1 -C /dist \
 && install -D -t /image/usr/bin /dist/geminga \
 && install -D -m 0644 -t /image/usr/share/doc/geminga /dist/LICENSE /dist/THIRD-PARTY-LICENSES \
 && install -D -m 0644 -t /image/etc/ssl/certs /etc/ssl/certs/ca-certificates.crt \
 && install -d -m 1777 /image/tmp \
 && install -d /owned/var/lib/geminga /owned/etc/geminga

FROM scratch
COPY --from=build /image /
COPY --from=build --chown=65532:65532 /owned/var/lib/geminga /var/lib/geminga
COPY --from=build --chown=65532:65532 /owned/etc/geminga /etc/geminga
USER 65532:65532
WORKDIR /var/lib/geminga
EXPOSE 6651 8443 6660 6670
ENTRYPOINT ["/usr/bin/geminga"]
CMD ["serve", "--config", "/etc/geminga/geminga.yaml"]
