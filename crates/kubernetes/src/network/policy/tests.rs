//! The rules are judged by a plain reading of the specification, which looks at one connection and the API's JSON.

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use serde_json::{Value, json};

use super::*;
use crate::client::{items, text};

const NAMESPACES: [&str; 2] = ["a", "b"];
const PROTOCOLS: [(&str, Protocol); 2] = [("TCP", Protocol::Tcp), ("UDP", Protocol::Udp)];
/// Three pods on each of two nodes, and two machines outside.
const ADDRESSES: [&str; 8] = [
    "10.244.0.2",
    "10.244.0.3",
    "10.244.0.4",
    "10.244.1.2",
    "10.244.1.3",
    "10.244.1.4",
    "192.0.2.1",
    "255.255.255.255",
];
const BLOCKS: [&str; 7] = [
    "0.0.0.0/0",
    "10.244.0.0/16",
    "10.244.0.2/31",
    "10.244.1.3/32",
    "192.0.2.0/24",
    "128.0.0.0/1",
    "0.0.0.0/1",
];

#[derive(Debug)]
struct World {
    namespaces: Vec<Value>,
    pods: Vec<Value>,
    policies: Vec<Value>,
}

fn selects(selector: &Value, object: &Value) -> bool {
    let label = |key: &str| &object["metadata"]["labels"][key];
    let is_met = |it: &Value| {
        let (value, values) = (label(text(it, "/key")), items(it, "/values"));
        match text(it, "/operator") {
            "In" => values.contains(value),
            "NotIn" => !values.contains(value),
            operator => value.is_null() == (operator == "DoesNotExist"),
        }
    };
    selector["matchLabels"].as_object().unwrap().iter().all(|(key, value)| label(key) == value)
        && items(selector, "/matchExpressions").iter().all(is_met)
}

impl World {
    fn pod_at(&self, address: &str) -> Option<&Value> {
        self.pods.iter().find(|pod| pod["status"]["podIP"] == address)
    }

    fn is_peer(&self, peer: &Value, home: &Value, address: &str) -> bool {
        let is_in = |block: &Value| {
            block
                .as_str()
                .unwrap()
                .parse::<Ipv4Net>()
                .unwrap()
                .contains(&address.parse::<Ipv4Addr>().unwrap())
        };
        if let Some(block) = peer.get("ipBlock") {
            return is_in(&block["cidr"]) && !items(block, "/except").iter().any(is_in);
        }
        let Some(pod) = self.pod_at(address) else { return false };
        let namespace =
            self.namespaces.iter().find(|it| it["metadata"]["name"] == pod["metadata"]["namespace"]).unwrap();
        let in_namespace = match &peer["namespaceSelector"] {
            Value::Null => namespace["metadata"]["name"] == *home,
            selector => selects(selector, namespace),
        };
        in_namespace && (peer["podSelector"].is_null() || selects(&peer["podSelector"], pod))
    }

    fn is_port(&self, wanted: &Value, (to, protocol, port): (&str, &str, u16)) -> bool {
        let is_named = |it: &Value| {
            it["name"] == wanted["port"] && it["protocol"] == protocol && it["containerPort"] == port
        };
        wanted["protocol"] == protocol
            && match &wanted["port"] {
                Value::Null => true,
                Value::String(_) => self
                    .pod_at(to)
                    .is_some_and(|pod| items(pod, "/spec/containers/0/ports").iter().any(is_named)),
                first => (first.as_u64()..=wanted["endPort"].as_u64().or(first.as_u64()))
                    .contains(&Some(port.into())),
            }
    }

    fn permits(&self, from: &str, destination @ (to, ..): (&str, &str, u16)) -> bool {
        let sides =
            [("Egress", "/spec/egress", "/to", from, to), ("Ingress", "/spec/ingress", "/from", to, from)];
        sides.into_iter().all(|(kind, rules, peers, own, other)| {
            let Some(pod) = self.pod_at(own) else { return true };
            let home = &pod["metadata"]["namespace"];
            let isolates = |policy: &&Value| {
                policy["metadata"]["namespace"] == *home
                    && selects(&policy["spec"]["podSelector"], pod)
                    && items(policy, "/spec/policyTypes").contains(&kind.into())
            };
            let allows = |rule: &Value| {
                let (peers, ports) = (items(rule, peers), items(rule, "/ports"));
                (peers.is_empty() || peers.iter().any(|peer| self.is_peer(peer, home, other)))
                    && (ports.is_empty() || ports.iter().any(|port| self.is_port(port, destination)))
            };
            let policies: Vec<_> = self.policies.iter().filter(isolates).collect();
            policies.is_empty() || policies.iter().any(|policy| items(policy, rules).iter().any(allows))
        })
    }

    fn rules_of(&self, subnet: Ipv4Net) -> Rules {
        fn listed<T>(objects: &[Value], trim: fn(&Value) -> T) -> Listed<T> {
            let key = |(n, it): (usize, &Value)| {
                (
                    text(it, "/metadata/namespace").into(),
                    it["metadata"]["name"].as_str().map_or(n.to_string(), Into::into),
                )
            };
            objects.iter().enumerate().map(key).zip(objects.iter().map(trim)).collect()
        }
        let (pods, namespaces) = (listed(&self.pods, Pod::of), listed(&self.namespaces, labels_of));
        let leases =
            pods.values().map(|pod| (pod.address.unwrap(), &*pod.uid)).filter(|(it, _)| subnet.contains(it));
        Cluster::new(&pods, &namespaces, subnet, leases).rules(&listed(&self.policies, Policy::of))
    }
}

/// As the rendered chains do.
fn passes(
    rules: &Rules,
    subnet: Ipv4Net,
    [from, to]: [Ipv4Addr; 2],
    (protocol, port): (Protocol, u16),
) -> bool {
    let fits = |(of, first, last)| of == protocol && (first..=last).contains(&port);
    [(Direction::Egress, from, to), (Direction::Ingress, to, from)].into_iter().all(
        |(direction, own, other)| {
            let is_allowed = |allows: &Vec<Allow>| {
                allows.iter().any(|it| holds(&it.peers, other) && it.ports.is_none_or(fits))
            };
            !subnet.contains(&own)
                || rules.0.get(&(direction, own)).is_some_and(|it| it.as_ref().is_none_or(is_allowed))
        },
    )
}

fn word(words: &'static [&'static str]) -> impl Strategy<Value = &'static str> {
    select(words)
}

fn labels(most: usize) -> impl Strategy<Value = Value> {
    vec((word(&["k", "l"]), word(&["x", "y"])), 0..=most).prop_map(|pairs| json!(BTreeMap::from_iter(pairs)))
}

fn selector() -> impl Strategy<Value = Value> {
    let requirement = (
        word(&["k", "l"]),
        word(&["In", "NotIn", "Exists", "DoesNotExist"]),
        subsequence(&["x", "y"], 1..=2),
    )
        .prop_map(|(key, operator, values)| json!({"key": key, "operator": operator, "values": values}));
    (labels(1), vec(requirement, 0..2))
        .prop_map(|(labels, more)| json!({"matchLabels": labels, "matchExpressions": more}))
}

fn rules(peers_key: &'static str) -> impl Strategy<Value = Vec<Value>> {
    let peer = prop_oneof![
        (word(&BLOCKS), subsequence(&BLOCKS[1..], 0..3))
            .prop_map(|(cidr, except)| json!({"ipBlock": {"cidr": cidr, "except": except}})),
        selector().prop_map(|pods| json!({"podSelector": pods})),
        (option::of(selector()), selector())
            .prop_map(|(pods, spaces)| json!({"podSelector": pods, "namespaceSelector": spaces})),
    ];
    let number = prop_oneof![
        Just((Value::Null, None)),
        word(&["p", "q"]).prop_map(|name| (name.into(), None)),
        (80..82u16, option::of(82..84u16)).prop_map(|(first, last): (u16, Option<u16>)| (first.into(), last)),
    ];
    let port = (word(&["TCP", "UDP"]), number)
        .prop_map(|(protocol, (port, end))| json!({"protocol": protocol, "port": port, "endPort": end}));
    vec(
        (vec(peer, 0..3), vec(port, 0..3))
            .prop_map(move |(peers, ports)| json!({peers_key: peers, "ports": ports})),
        0..3,
    )
}

fn world() -> impl Strategy<Value = World> {
    let port = (word(&["p", "q"]), word(&["TCP", "UDP"]), 80..84).prop_map(
        |(name, protocol, number)| json!({"name": name, "protocol": protocol, "containerPort": number}),
    );
    let kinds = subsequence(&["Ingress", "Egress"], 1..=2);
    let policy = (word(&NAMESPACES), selector(), kinds, rules("from"), rules("to")).prop_map(|(home, pods, kinds, ingress, egress)| {
        json!({"metadata": {"namespace": home}, "spec": {"podSelector": pods, "policyTypes": kinds, "ingress": ingress, "egress": egress}})
    });
    let pod = |(address, (namespace, labels, ports)): (&str, (&str, Value, Vec<Value>))| {
        let metadata = json!({"namespace": namespace, "uid": address, "labels": labels});
        json!({"metadata": metadata, "spec": {"containers": [{"ports": ports}]}, "status": {"podIP": address}})
    };
    let namespace = |(name, labels)| json!({"metadata": {"name": name, "labels": labels}});
    (vec(labels(2), 2), vec((word(&NAMESPACES), labels(2), vec(port, 0..3)), 6), vec(policy, 0..5)).prop_map(
        move |(namespaces, pods, policies)| World {
            namespaces: NAMESPACES.into_iter().zip(namespaces).map(namespace).collect(),
            pods: ADDRESSES.into_iter().zip(pods).map(pod).collect(),
            policies,
        },
    )
}

proptest! {
    #[test]
    fn two_nodes_together_pass_just_what_the_specification_permits(world in world()) {
        let nodes = ["10.244.0.0/24", "10.244.1.0/24"].map(|it| it.parse().unwrap()).map(|it| (it, world.rules_of(it)));
        let pairs = ADDRESSES.iter().flat_map(|from| ADDRESSES.map(|to| [*from, to])).filter(|[from, to]| from != to);
        for ends @ [from, to] in pairs {
            for ((name, protocol), port) in PROTOCOLS.into_iter().flat_map(|it| (80..85).map(move |port| (it, port))) {
                let ends = ends.map(|it| it.parse().unwrap());
                let gets_through = nodes.iter().all(|(subnet, rules)| passes(rules, *subnet, ends, (protocol, port)));
                prop_assert_eq!(gets_through, world.permits(from, (to, name, port)), "{} to {}, {} {}", from, to, name, port);
            }
        }
    }
}

#[test]
fn an_address_means_the_pod_that_holds_its_lease_and_no_other() {
    let (subnet, address) = ("10.244.0.0/24".parse().unwrap(), Ipv4Addr::new(10, 244, 0, 2));
    let pod =
        |uid: &str, status| (global(uid), Pod::of(&json!({"metadata": {"uid": uid}, "status": status})));
    let (pods, namespaces) =
        ([pod("old", json!({"podIP": address})), pod("new", json!({}))].into(), Listed::new());
    let holders = |uid| {
        let cluster = Cluster::new(&pods, &namespaces, subnet, [(address, uid)].into_iter());
        Vec::from_iter(cluster.local().map(|(_, pod)| pod.uid.clone()))
    };
    assert_eq!(holders("new"), ["new"]);
    assert!(holders("unheard of").is_empty());
}
