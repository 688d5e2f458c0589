# ECR, with the pod's own IAM role and no Secret. The image needs kubelet's provider plugin:
#
#   FROM registry.example/wasm-larder:0.1.0
#   COPY ecr-credential-provider /opt/larder/providers/
image:
  repository: registry.example/wasm-larder-ecr

serviceAccount:
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/pull-plugins
podAnnotations:
  # Envoy has no use for the role.
  eks.amazonaws.com/skip-containers: envoy

config:
  plugins:
    - name: auth
      url: oci://111122223333.dkr.ecr.eu-west-1.amazonaws.com/team/auth:v1
  credentials:
    providerConfig: providers.yaml
    providerBinDir: /opt/larder/providers

files:
  providers.yaml: |
    apiVersion: kubelet.config.k8s.io/v1
    kind: CredentialProviderConfig
    providers:
      - name: ecr-credential-provider
        apiVersion: credentialprovider.kubelet.k8s.io/v1
        matchImages: [111122223333.dkr.ecr.eu-west-1.amazonaws.com]
        defaultCacheDuration: 6h
