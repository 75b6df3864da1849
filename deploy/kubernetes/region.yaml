# One region of three nodes, for Kubernetes 1.31 or later. Apply it to a namespace for each region. The secrets
# geminga-1 to geminga-3 are the folders that `geminga init` wrote for the region's nodes: see docs/deploying.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: geminga
spec:
  replicas: 3
  ordinals: {start: 1}
  serviceName: geminga
  podManagementPolicy: Parallel  # no node of a new region is ready until all have met
  minReadySeconds: 30            # for bundles to settle; a node is ready once it has what it missed
  selector:
    matchLabels: {app.kubernetes.io/name: geminga}
  template:
    metadata:
      labels: {app.kubernetes.io/name: geminga}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: geminga}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: geminga}
      containers:
        - name: geminga
          image: geminga
          args:
            - serve
            - --config=/etc/geminga/$(INDEX)/geminga.yaml
            - --set=listen.pulsarTLS=0.0.0.0:6651
            - --set=listen.https=0.0.0.0:8443
            - --set=listen.node=0.0.0.0:6660
            - --set=listen.geo=0.0.0.0:6670
            - --set=broker.singleAddress=true
            - --set=log.format=json
          env:
            - name: INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: pulsar-tls, containerPort: 6651}
            - {name: https, containerPort: 8443}
            - {name: node, containerPort: 6660}
            - {name: geo, containerPort: 6670}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/geminga}
            - {name: node-1, mountPath: /etc/geminga/1, readOnly: true}
            - {name: node-2, mountPath: /etc/geminga/2, readOnly: true}
            - {name: node-3, mountPath: /etc/geminga/3, readOnly: true}
      # The pods share one template, so each sees the keys of its region's three nodes.
      volumes:
        - {name: node-1, secret: {secretName: geminga-1, defaultMode: 288}}  # 0440
        - {name: node-2, secret: {secretName: geminga-2, defaultMode: 288}}
        - {name: node-3, secret: {secretName: geminga-3, defaultMode: 288}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
# It gives each pod the name geminga-N.geminga.NAMESPACE.svc, by which nodes and regions reach it.
apiVersion: v1
kind: Service
metadata:
  name: geminga
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: geminga}
  ports:
    - {name: pulsar-tls, port: 6651}
    - {name: https, port: 8443}
    - {name: node, port: 6660}
    - {name: geo, port: 6670}
---
# The one address of the region's clients, inside the cluster and outside. Its port serves Pulsar's protocol and HTTPS
# alike, and any pod relays to a topic's owner.
apiVersion: v1
kind: Service
metadata:
  name: geminga-clients
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local  # keeps clients' addresses, for stats and limits
  selector: {app.kubernetes.io/name: geminga}
  ports:
    - {name: clients, port: 6651, targetPort: pulsar-tls}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: geminga
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: geminga}
