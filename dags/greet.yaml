apiVersion: graphcore.ai/v1alpha1
kind: IPUJob
metadata:
  generateName: greet-
  labels:
    example: greet
spec:
  jobInstances: 1
  ipusPerJobInstance: "2"
  restartPolicy:
    type: OnFailure
    backOffLimit: 2
  workers:
    template:
      spec:
        containers:
          - name: greet
            image: sandbox.invalid/python
            command: [python, -c]
            args:
              - |
                import json, os
                print("::ipu-result::" + json.dumps(os.environ["GREETING"].upper()))
            env:
              - name: GREETING
                # A block holds any text, quotes and all. Kubernetes would expand $(NAME), unless $ is doubled.
                value: |2-
                  {{ params.greeting | string | replace("$", "$$") | indent(18) }}
