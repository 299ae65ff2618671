# An overlay sets the namespace and the image, and supplies the ConfigMap joiner-settings; see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - joiner.yaml
