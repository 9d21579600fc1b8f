//! What the network needs of Pods, Namespaces and NetworkPolicies, under the API's own names.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use serde::Deserialize;
use serde_json::Value;

use crate::client::{items, text};

pub type Labels = BTreeMap<String, String>;

pub fn labels_of(object: &Value) -> Labels {
    Labels::deserialize(&object["metadata"]["labels"]).unwrap_or_default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

/// As nft writes it.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_ascii_lowercase())
    }
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ContainerPort {
    name: String,
    pub protocol: Protocol,
    #[serde(rename = "containerPort")]
    pub number: u16,
    #[serde(rename = "hostPort")]
    pub host_port: Option<u16>,
    #[serde(rename = "hostIP")]
    pub host_address: String,
}

#[derive(PartialEq)]
pub struct Pod {
    pub uid: String,
    pub labels: Labels,
    /// None if it has its node's, or has ended.
    pub address: Option<Ipv4Addr>,
    pub ports: Vec<ContainerPort>,
}

impl Pod {
    pub fn of(object: &Value) -> Self {
        let has_own = object["spec"]["hostNetwork"] != true
            && !["Succeeded", "Failed"].contains(&text(object, "/status/phase"));
        let sidecars =
            items(object, "/spec/initContainers").iter().filter(|it| it["restartPolicy"] == "Always");
        let ports =
            items(object, "/spec/containers").iter().chain(sidecars).flat_map(|it| items(it, "/ports"));
        Self {
            uid: text(object, "/metadata/uid").into(),
            labels: labels_of(object),
            address: text(object, "/status/podIP").parse().ok().filter(|_| has_own),
            ports: ports.filter_map(|port| ContainerPort::deserialize(port).ok()).collect(),
        }
    }

    pub fn ports_named(&self, name: &str, protocol: Protocol) -> impl Iterator<Item = u16> {
        self.ports
            .iter()
            .filter(move |port| port.name == name && port.protocol == protocol)
            .map(|port| port.number)
    }
}

#[derive(PartialEq, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

#[derive(PartialEq, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    match_labels: Labels,
    match_expressions: Vec<Requirement>,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        let is_met = |Requirement { key, operator, values }: &Requirement| match operator {
            Operator::In => labels.get(key).is_some_and(|value| values.contains(value)),
            Operator::NotIn => labels.get(key).is_none_or(|value| !values.contains(value)),
            Operator::Exists => labels.contains_key(key),
            Operator::DoesNotExist => !labels.contains_key(key),
        };
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(is_met)
    }
}

#[derive(PartialEq, Deserialize)]
pub struct IpBlock {
    pub cidr: String,
    #[serde(default)]
    pub except: Vec<String>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Peer {
    pub pod_selector: Option<Selector>,
    pub namespace_selector: Option<Selector>,
    pub ip_block: Option<IpBlock>,
}

#[derive(PartialEq, Deserialize)]
#[serde(untagged)]
pub enum PortOrName {
    Number(u16),
    Name(String),
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub protocol: Protocol,
    pub port: Option<PortOrName>,
    pub end_port: Option<u16>,
}

/// An empty list stands for everything.
#[derive(Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Rule {
    #[serde(rename = "from", alias = "to")]
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(PartialEq)]
pub struct Policy {
    pub pods: Selector,
    /// None if it does not isolate its pods in that direction.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
}

impl Policy {
    /// What cannot be read selects every pod, and allows nothing. The API server fills in `policyTypes`.
    pub fn of(object: &Value) -> Self {
        let pods = Selector::deserialize(&object["spec"]["podSelector"]).ok();
        let rules = |kind: &str, at: &str| {
            let readable = items(object, at).iter().filter_map(|rule| Rule::deserialize(rule).ok());
            let rules = readable.filter(|_| pods.is_some());
            items(object, "/spec/policyTypes").iter().any(|it| it == kind).then(|| rules.collect())
        };
        let (ingress, egress) = (rules("Ingress", "/spec/ingress"), rules("Egress", "/spec/egress"));
        Self { pods: pods.unwrap_or_default(), ingress, egress }
    }
}
