apiVersion: v1
kind: Service
metadata:
  name: so2net
spec:
  selector:
    app: so2net
  ports:
    - name: http
      port: 80
      targetPort: http
