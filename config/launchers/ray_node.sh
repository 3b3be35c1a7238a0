#!/usr/bin/env bash
# One node of a Ray cluster, with a daemon for as long as it is up. Ray's workers inherit
# RINGFEED_SOCKET from the node that starts them.
#
#   ./ray_node.sh head [OPTION...]          on the first node
#   ./ray_node.sh node0:6379 [OPTION...]    on each of the others
#
# The options are those of `ray start`. Every node, and the driver, needs the cluster's token, as in
# RAY_AUTH_TOKEN.
set -euo pipefail

case ${1:?say head, or the address of the head} in
    head) role=(--head --include-dashboard=false) ;;
    *) role=(--address "$1") ;;
esac

# Without --block, `ray start` would return at once, and the daemon would stop.
exec ringfeed run -- ray start --block --disable-usage-stats "${role[@]}" "${@:2}"
