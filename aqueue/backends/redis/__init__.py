"""Redis and Valkey: one server, a cluster or Sentinel. `lua/keys.lua` maps what is stored."""
