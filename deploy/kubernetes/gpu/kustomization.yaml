apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
images:
  - name: .* # A pattern, as the base may have renamed the image.
    newTag: cuda
patches:
  # CPU utilization does not measure a GPU's load, and each replica needs a GPU of its own.
  - patch: |
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata:
        name: so2net
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: so2net
      spec:
        # An old pod must end first, as there may be no spare GPU for a new one.
        strategy:
          rollingUpdate:
            maxSurge: 0
            maxUnavailable: 1
        template:
          spec:
            containers:
              - name: so2net
                env:
                  - name: SO2NET_DEVICE
                    value: cuda
                resources:
                  requests:
                    memory: 2Gi
                  limits:
                    nvidia.com/gpu: 1
