//! A container's `hostPort`: connections to that port of the node go to its pod.

use std::net::Ipv4Addr;

use ashlar_formats::cluster::{CURATOR_PORT, ETCD_PEER_PORT};
use ashlar_formats::{image, kubernetes};

use super::policy::{Pod, Protocol};
use crate::{COMMAND_LIMIT, command};

/// A pod that took one of these would cut the node off from its cluster or its owner.
const OWN_PORTS: [(Protocol, u16); 6] = [
    (Protocol::Tcp, image::API_PORT),
    (Protocol::Tcp, CURATOR_PORT),
    (Protocol::Tcp, ETCD_PEER_PORT),
    (Protocol::Tcp, kubernetes::API_PORT),
    (Protocol::Tcp, kubernetes::KUBELET_PORT),
    (Protocol::Udp, kubernetes::POD_TUNNEL_PORT),
];

#[derive(Clone, PartialEq)]
pub struct Mapping {
    pub protocol: Protocol,
    /// None for each of the node's addresses.
    pub host_address: Option<Ipv4Addr>,
    pub host_port: u16,
    pub pod: Ipv4Addr,
    pub port: u16,
}

pub fn of<'a>(pods: impl Iterator<Item = (Ipv4Addr, &'a Pod)>) -> Vec<Mapping> {
    let mut mappings = Vec::new();
    for (pod, port) in pods.flat_map(|(address, pod)| pod.ports.iter().map(move |port| (address, port))) {
        let host_address = match &*port.host_address {
            "" | "0.0.0.0" => Ok(None),
            address => address.parse().map(Some),
        };
        if let (Some(host_port), Ok(host_address)) = (port.host_port.filter(|it| *it != 0), host_address) {
            mappings.push(Mapping {
                protocol: port.protocol,
                host_address,
                host_port,
                pod,
                port: port.number,
            });
        }
    }
    mappings
}

impl Mapping {
    fn is_possible(&self) -> bool {
        !OWN_PORTS.contains(&(self.protocol, self.host_port))
            && self.host_address.is_none_or(|it| !it.is_loopback())
    }
}

/// Chains for nft. They come after those of Services.
pub fn render(mappings: &[Mapping]) -> String {
    let (mut ports, mut hairpins) = (String::new(), String::new());
    for Mapping { protocol, host_address, host_port, pod, port } in
        mappings.iter().filter(|it| it.is_possible())
    {
        let only = host_address.map(|address| format!("ip daddr {address} ")).unwrap_or_default();
        ports += &format!("{only}{protocol} dport {host_port} dnat to {pod}:{port}\n");
        hairpins += &format!("ip saddr {pod} ip daddr {pod} masquerade\n");
    }
    let to_node = "ip daddr != 127.0.0.0/8 fib daddr type local jump host_ports";
    format!(
        "chain host_ports {{\n{ports}}}\n\
         chain arrive {{\ntype nat hook prerouting priority -90\n{to_node}\n}}\n\
         chain send {{\ntype nat hook output priority -90\n{to_node}\n}}\n\
         chain hairpin {{\ntype nat hook postrouting priority 110\n{hairpins}}}\n"
    )
}

/// A UDP sender that keeps its port would otherwise go on reaching whatever it first reached.
pub async fn end_old_flows(before: &[Mapping], after: &[Mapping]) {
    for new in after.iter().filter(|it| !before.contains(it)) {
        if !new.is_possible() {
            log::warn!(
                "the pod at {} cannot have the hostPort {}: it is the node's own, or on loopback",
                new.pod,
                new.host_port
            );
        } else if new.protocol == Protocol::Udp {
            let delete =
                ["/usr/sbin/conntrack", "--delete", "--proto", "udp", "--dport", &new.host_port.to_string()];
            // It fails if there are none.
            let _ = command(&delete, "", COMMAND_LIMIT).await;
        }
    }
}
