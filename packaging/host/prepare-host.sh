#!/bin/sh
# Tells a node's network managers to leave secondary ENIs, pods' links, routes and rules to
# routed-eni. Run it as root on each instance, for example as user data. It is safe to run again.
# It does not call AWS, and changes only the managers that are installed. See docs/hosts.md.
#
#   PRIMARY=ens5      the primary ENI's link, if the best default route does not use it
#   KEEP="ens7 ens8"  other links that the host must go on configuring
set -eu
set -f # a link's name is not a pattern of file names
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "prepare-host: $*" >&2
    exit 1
}

# Writes stdin to a file. Returns 1 if the file had that content already.
put() {
    content=$(cat)
    if [ -f "$1" ] && [ "$(cat "$1")" = "$content" ]; then return 1; fi
    mkdir -p "${1%/*}" && printf '%s\n' "$content" >"$1.new" && chmod 644 "$1.new" &&
        sync "$1.new" && mv "$1.new" "$1" || fail "cannot write $1"
    echo "prepare-host: wrote $1"
}

# Runs systemctl or udevadm, unless systemd does not run here.
live() {
    if [ -d /run/systemd/system ]; then "$@"; fi
}

has_unit() {
    [ -e "/usr/lib/systemd/system/$1" ] || [ -e "/lib/systemd/system/$1" ]
}

alternative_names() {
    ip link show dev "$1" 2>/dev/null | sed -n 's/^ *altname //p'
}

default_link() {
    # The kernel lists the route with the lowest metric first.
    ip "$1" route show default | sed -n 's/.* dev \([^ ]*\).*/\1/p' | head -n 1
}

[ "$#" = 0 ] || fail "it takes no arguments; the top of this file lists its variables"
[ "$(id -u)" = 0 ] || fail "run it as root"
primary=${PRIMARY:-$(default_link -4)}
primary=${primary:-$(default_link -6)}
[ -n "$primary" ] || fail "there is no default route; set PRIMARY to the primary ENI's link"
kept="$primary $(printf %s "${KEEP:-}" | tr , ' ')"
for link in $kept; do
    case $link in *[!A-Za-z0-9_.-]*) fail "'$link' is not the name of a link" ;; esac
done
mac=$(cat "/sys/class/net/$primary/address") || fail "there is no link $primary; correct PRIMARY"
restart_networkd=false

# Every minute, amazon-ec2-net-utils gives each ENI's link all of the ENI's addresses. The host then
# keeps the packets that are meant for pods.
if has_unit policy-routes@.service; then
    put /etc/udev/rules.d/99-vpc-policy-routes.rules <<END && live udevadm control --reload
# routed-eni: this file hides the rules of amazon-ec2-net-utils.
END
    live systemctl stop 'refresh-policy-routes@*' 'policy-routes@*'
    if [ -n "$(find /run/systemd/network -name ec2net_alias.conf -print -delete 2>/dev/null)" ]; then
        restart_networkd=true
    fi
fi

if has_unit systemd-networkd.service; then
    # Otherwise networkd deletes the routes and rules of others whenever it configures a link.
    put /etc/systemd/networkd.conf.d/90-routed-eni.conf <<END && restart_networkd=true
[Network]
ManageForeignRoutes=no
ManageForeignRoutingPolicyRules=no
END
    # If this file matched the primary ENI, the instance would have no network. So it spares the
    # primary by name and by MAC, and has no effect on an instance made from an image of this one.
    # Name= also matches a link's alternative names. Property= covers those that are added later.
    machine=$(cat /etc/machine-id 2>/dev/null || true)
    names=$(for link in $kept; do printf '%s ' "$link" $(alternative_names "$link"); done)
    properties=$(printf 'INTERFACE=%s ' $kept)
    put /etc/systemd/network/05-routed-eni.network <<END && restart_networkd=true
[Match]
Host=${machine:-$(uname -n)}
Name=en* eth*
Name=!${names% }
Property=!${properties}ID_NET_NAME_MAC=enx$(echo "$mac" | tr -d :)

[Link]
Unmanaged=yes
END
fi

if has_unit systemd-udevd.service || has_unit systemd-networkd.service; then
    # Otherwise udev may change the MAC of a host veth, which its pod has in a fixed ARP entry.
    drop_ins=/etc/systemd/network/99-default.link.d
    put $drop_ins/90-routed-eni.conf <<END && live udevadm control --reload
[Link]
MACAddressPolicy=none
END
fi

if [ -d /etc/cloud/cloud.cfg.d ]; then
    # Otherwise cloud-init configures each new ENI, with all its addresses.
    put /etc/cloud/cloud.cfg.d/99-routed-eni.cfg <<END || true
updates:
  network:
    when: [boot-new-instance]
END
fi

# Debian 11 runs DHCP on every new link whose name starts with "en", so also on pods' host veths.
rules=/etc/udev/rules.d/75-cloud-ifupdown.rules
if [ -f $rules ]; then
    put $rules <<END && live udevadm control --reload
$(sed 's/|en\*"/|en[!i]*"/' $rules)
END
fi

if has_unit nm-cloud-setup.service; then
    # Like amazon-ec2-net-utils, it gives each ENI's link all of the ENI's addresses.
    for unit in nm-cloud-setup.service nm-cloud-setup.timer; do
        ln -sf /dev/null /etc/systemd/system/$unit
    done
    live systemctl daemon-reload
    live systemctl stop nm-cloud-setup.timer nm-cloud-setup.service
fi

if has_unit NetworkManager.service; then
    spared=$(for link in $kept; do printf 'except:interface-name:%s,' "$link"; done)
    drop_ins=/etc/NetworkManager/conf.d
    put $drop_ins/90-routed-eni.conf <<END && live systemctl try-reload-or-restart NetworkManager
[device-routed-eni]
match-device=interface-name:en*,interface-name:eth*,${spared}except:mac:$mac
managed=0
END
fi

if $restart_networkd; then
    live systemctl try-restart systemd-networkd
fi
echo "prepare-host: done; the host keeps ${kept% }"
