# A single node that serves this machine alone: clients at pulsar://localhost:6650, and the admin API
# at http://localhost:8080. To serve others, replace this file with one that `geminga init` writes.
# See deploying.md and configuration.md in /usr/share/doc/geminga/docs.

region: standalone
dataDir: /var/lib/geminga/standalone-1

bootstrap:
  tenants:
    - name: public
      regions: [standalone]
  namespaces:
    - name: public/default
      regions: [standalone]
