# The aws-node container of the tests' amazon-vpc-cni-k8s. Like the real one, it overwrites the
# plugins and the network configuration, and listens on port 61678. Its aws-cni answers only DEL and
# VERSION.
cd /host/opt/cni/bin
cat >.new <<'PLUGIN'
#!/bin/sh
case $CNI_COMMAND in
VERSION) echo '{"cniVersion": "0.4.0", "supportedVersions": ["0.3.0"]}' ;;
ADD) exit 1 ;;
esac
PLUGIN
chmod +x .new
for name in bandwidth bridge dhcp dummy firewall host-device host-local ipvlan loopback macvlan \
    portmap ptp sbr static tap tuning vlan vrf aws-cni; do
    cp .new .next && mv .next $name
done
rm .new
echo '{"cniVersion": "0.4.0", "name": "aws-cni", "disableCheck": true,
"plugins": [{"type": "aws-cni"}]}' >/host/etc/cni/net.d/10-aws.conflist

# If our daemon were still running, it would hold the port.
httpd -p 61678 || echo "two daemons on $MY_NODE_NAME" >>/host/var/log/aws-routed-eni/overlap
mkdir -p /app
printf '#!/bin/sh\n' >/app/grpc-health-probe && chmod +x /app/grpc-health-probe
trap exit TERM
sleep 9999 &
wait
