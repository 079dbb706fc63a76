version: v2
lint:
  use: [STANDARD, COMMENTS]
  # The services, `Request`, `Response` and `FinishReason` keep the names that users already know.
  except: [SERVICE_SUFFIX, RPC_RESPONSE_STANDARD_NAME]
  ignore_only:
    RPC_REQUEST_STANDARD_NAME: [splitserve/v1/inference.proto, splitserve/v1/worker.proto]
    # `WatchCache` and `WatchIterationStats` are the same calls in both services.
    RPC_REQUEST_RESPONSE_UNIQUE: [splitserve/v1/inference.proto, splitserve/v1/worker.proto]
    ENUM_VALUE_PREFIX: [splitserve/v1/inference.proto]
    ENUM_ZERO_VALUE_SUFFIX: [splitserve/v1/adapters.proto, splitserve/v1/inference.proto]
breaking:
  use: [FILE]
