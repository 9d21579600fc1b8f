//! NetworkPolicy: from the cluster's objects to what each of this node's pods may send and receive. Pure functions.

mod objects;
mod render;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

pub use self::objects::{Labels, Pod, Policy, Protocol, labels_of};
use self::objects::{Peer, PortOrName, Rule};
use crate::client::{Listed, global};

/// Sorted ranges of addresses, ends included, none of which touch.
type Addresses = Vec<(u32, u32)>;

const EVERY_ADDRESS: (u32, u32) = (0, u32::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Allow {
    /// The other end.
    peers: Addresses,
    /// The destination's first and last port. None allows every protocol.
    ports: Option<(Protocol, u16, u16)>,
}

/// For each known pod of this node, what it may do in a direction. None if no policy isolates it in that one.
#[derive(Default)]
pub struct Rules(BTreeMap<(Direction, Ipv4Addr), Option<Vec<Allow>>>);

fn merged(mut ranges: Vec<(u32, u32)>) -> Addresses {
    ranges.sort_unstable();
    ranges.dedup_by(|next, last| {
        let touches = next.0 <= last.1.saturating_add(1);
        last.1 = if touches { last.1.max(next.1) } else { last.1 };
        touches
    });
    ranges
}

fn ends(subnet: Ipv4Net) -> (u32, u32) {
    (subnet.network().to_bits(), subnet.broadcast().to_bits())
}

fn without(ranges: Addresses, (first, last): (u32, u32)) -> Addresses {
    let parts = |(start, end): (u32, u32)| {
        [
            (start < first).then(|| (start, end.min(first - 1))),
            (end > last).then(|| (start.max(last + 1), end)),
        ]
    };
    ranges.into_iter().flat_map(parts).flatten().collect()
}

fn holds(addresses: &Addresses, address: Ipv4Addr) -> bool {
    let next = addresses.partition_point(|(_, last)| *last < address.to_bits());
    addresses.get(next).is_some_and(|(first, _)| *first <= address.to_bits())
}

struct Endpoint<'a> {
    namespace: &'a str,
    pod: &'a Pod,
    address: Ipv4Addr,
}

/// The pods that have an address of their own, as one node sees them.
pub struct Cluster<'a> {
    endpoints: Vec<Endpoint<'a>>,
    namespaces: &'a Listed<Labels>,
    subnet: Ipv4Net,
}

impl<'a> Cluster<'a> {
    /// Within the node's `subnet`, only its `leases` count: each is an address, and the uid of its pod.
    pub fn new(
        pods: &'a Listed<Pod>,
        namespaces: &'a Listed<Labels>,
        subnet: Ipv4Net,
        leases: impl Iterator<Item = (Ipv4Addr, &'a str)>,
    ) -> Self {
        let mut leased = BTreeMap::<&str, Vec<Ipv4Addr>>::new();
        leases.for_each(|(address, uid)| leased.entry(uid).or_default().push(address));
        let mut endpoints = Vec::new();
        for ((namespace, _), pod) in pods {
            let elsewhere = pod.address.filter(|address| !subnet.contains(address));
            let addresses = leased.remove(&*pod.uid).unwrap_or_else(|| Vec::from_iter(elsewhere));
            endpoints.extend(addresses.into_iter().map(|address| Endpoint { namespace, pod, address }));
        }
        Self { endpoints, namespaces, subnet }
    }

    pub fn local(&self) -> impl Iterator<Item = (Ipv4Addr, &'a Pod)> {
        self.endpoints.iter().filter(|it| self.subnet.contains(&it.address)).map(|it| (it.address, it.pod))
    }

    /// `home` is the policy's namespace.
    fn addresses_of(&self, peer: &Peer, home: &str) -> Addresses {
        if let Some(block) = &peer.ip_block {
            let range = |text: &String| text.parse().ok().map(ends);
            // An exception that cannot be read must not widen the block.
            let exceptions = block.except.iter().map(|it| range(it).unwrap_or(EVERY_ADDRESS));
            return exceptions.fold(Vec::from_iter(range(&block.cidr)), without);
        }
        let is_selected = |endpoint: &&Endpoint| {
            let in_namespace =
                peer.namespace_selector.as_ref().map_or(endpoint.namespace == home, |selector| {
                    self.namespaces
                        .get(&global(endpoint.namespace))
                        .is_some_and(|labels| selector.matches(labels))
                });
            in_namespace && peer.pod_selector.as_ref().is_none_or(|it| it.matches(&endpoint.pod.labels))
        };
        self.endpoints
            .iter()
            .filter(is_selected)
            .map(|it| (it.address.to_bits(), it.address.to_bits()))
            .collect()
    }

    fn peers(&self, rule: &Rule, home: &str) -> Addresses {
        if rule.peers.is_empty() {
            return vec![EVERY_ADDRESS];
        }
        merged(rule.peers.iter().flat_map(|peer| self.addresses_of(peer, home)).collect())
    }

    /// What `rule` allows the pod `own`. A port's name means what it does to the pod that receives.
    fn allows(&self, rule: &Rule, peers: &Addresses, direction: Direction, own: &Pod) -> Vec<Allow> {
        let to_all = |ports| Allow { peers: peers.clone(), ports };
        let mut allows = Vec::from_iter(rule.ports.is_empty().then(|| to_all(None)));
        for port in &rule.ports {
            let range = |first, last| Some((port.protocol, first, last));
            match (&port.port, direction) {
                (None, _) => allows.push(to_all(range(0, u16::MAX))),
                (Some(PortOrName::Number(first)), _) => {
                    allows.push(to_all(range(*first, port.end_port.unwrap_or(*first))))
                }
                (Some(PortOrName::Name(name)), Direction::Ingress) => {
                    allows.extend(
                        own.ports_named(name, port.protocol).map(|number| to_all(range(number, number))),
                    );
                }
                (Some(PortOrName::Name(name)), Direction::Egress) => {
                    let mut by_number = BTreeMap::<u16, Addresses>::new();
                    for Endpoint { pod, address, .. } in
                        self.endpoints.iter().filter(|it| holds(peers, it.address))
                    {
                        for number in pod.ports_named(name, port.protocol) {
                            by_number.entry(number).or_default().push((address.to_bits(), address.to_bits()));
                        }
                    }
                    let allow =
                        |(number, peers)| Allow { peers: merged(peers), ports: range(number, number) };
                    allows.extend(by_number.into_iter().map(allow));
                }
            }
        }
        allows.retain(|allow| !allow.peers.is_empty());
        allows
    }

    pub fn rules(&self, policies: &Listed<Policy>) -> Rules {
        let local: Vec<_> = self.endpoints.iter().filter(|it| self.subnet.contains(&it.address)).collect();
        let mut all = BTreeMap::new();
        for direction in [Direction::Ingress, Direction::Egress] {
            all.extend(local.iter().map(|own| ((direction, own.address), None)));
            for ((home, _), policy) in policies {
                let is_selected =
                    |own: &&&Endpoint| own.namespace == home && policy.pods.matches(&own.pod.labels);
                let selected: Vec<_> = local.iter().filter(is_selected).collect();
                let rules = if direction == Direction::Ingress { &policy.ingress } else { &policy.egress };
                let Some(rules) = rules.as_ref().filter(|_| !selected.is_empty()) else { continue };
                let peers: Vec<_> = rules.iter().map(|rule| self.peers(rule, home)).collect();
                for own in selected {
                    let allows: &mut Vec<_> =
                        all.entry((direction, own.address)).or_default().get_or_insert_default();
                    allows.extend(
                        rules
                            .iter()
                            .zip(&peers)
                            .flat_map(|(rule, peers)| self.allows(rule, peers, direction, own.pod)),
                    );
                }
            }
        }
        Rules(all)
    }
}
