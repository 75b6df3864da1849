apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [region.yaml]
images:
  - name: geminga
    newName: registry.example.com/geminga  # no image is published: push your own, and name it here
    newTag: 0.2.0
