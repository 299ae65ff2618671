additionalAnnotations: {}
