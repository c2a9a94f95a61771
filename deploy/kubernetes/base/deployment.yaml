apiVersion: apps/v1
kind: Deployment
metadata:
  name: so2net
spec:
  selector:
    matchLabels:
      app: so2net
  template:
    metadata:
      labels:
        app: so2net
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # A Service named so2net would otherwise inject SO2NET_PORT=tcp://... and its like.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: so2net
          image: so2net:cpu
          ports:
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 9464
          env:
            # Prometheus has no API key. This port needs none, and the Service does not expose it.
            - name: SO2NET_METRICS_PORT
              value: "9464"
            - name: SO2NET_API_KEY
              valueFrom:
                secretKeyRef:
                  name: so2net
                  key: api-key
                  optional: true
          # The CPU limit sets the number of workers, and each may take 2 GiB.
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
            limits:
              cpu: "2"
              memory: 4Gi
          startupProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            timeoutSeconds: 3
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          lifecycle:
            preStop: # Traffic goes on arriving until the pod has left every load balancer.
              exec:
                command: ["sleep", "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: ["ALL"]
          volumeMounts:
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tmp
          emptyDir:
            medium: Memory
            sizeLimit: 16Mi
