# scripts/dist sets the variables.
name: crfs
arch: ${ARCH}
version: ${VERSION}
section: admin
maintainer: crfs maintainers
description: |
  checkpoint filesystem over RDMA and persistent memory
  Jobs write to a FUSE mount; crfs gathers the writes and makes them durable
  on a server's persistent memory or disk.
depends: [fuse3]
overrides:
  deb:
    recommends: [libibverbs1, librdmacm1, ibverbs-providers]
  rpm: # by library, since Red Hat and SUSE name the packages differently
    recommends: ["libibverbs.so.1()(64bit)", "librdmacm.so.1()(64bit)"]
contents:
  - {src: "${TREE}/bin/*", dst: /usr/bin/, expand: true}
  - {src: "${TREE}/share", dst: /usr/share, type: tree, expand: true}
  - {src: "${TREE}/lib/crfs", dst: /usr/lib/crfs, type: tree, expand: true}
  - {src: "${TREE}/lib/systemd/system/*", dst: /lib/systemd/system/, expand: true, packager: deb}
  - {src: "${TREE}/lib/systemd/system/*", dst: /usr/lib/systemd/system/, expand: true, packager: rpm}
  - {src: /usr/bin/crfs, dst: /sbin/mount.crfs, type: symlink}
  - {src: packaging/crfsd.toml, dst: /etc/crfs/crfsd.toml, type: config|noreplace}
  - {src: packaging/data.toml, dst: /etc/crfs/data.toml, type: config|noreplace}
  - {src: packaging/lend.toml, dst: /etc/crfs/lend.toml, type: config|noreplace}
