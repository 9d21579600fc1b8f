//! From a node's place in its cluster to each program's options and files. Nothing here starts or reads anything.
//!
//! A program restarts when its flags or its settings change. Certificates and lists of nodes are files that it
//! reads again by itself, so a renewal or a new node restarts nothing.

mod controller;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::Result;
use ashlar_api::v1::{Assignment, Entry, SavedMembership};
use ashlar_cluster::agent::directory;
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::image::ROLE_MANAGER_PATH;
use ashlar_formats::kubernetes::{API_PORT, Settings, WORKER};
use ashlar_formats::service::{Health, LAST_TO_BE_KILLED, Role, ServiceSpec};
use ashlar_formats::units::Span;
use ipnet::IpNet;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::balancer;
use super::network::{self, Peer};

pub const FOLDERS: &str = "/var/lib/services";
pub const AUTHORITY_FILE: &str = "ca.pem";
pub const IDENTITY_FILE: &str = "identity.pem";
const CERTIFICATES_FILE: &str = "certificates.pem";
const SHARED: [&str; 3] = ["kube-balancer", "kube-network", "kube-proxy"];

#[derive(Clone, PartialEq)]
pub struct Program {
    pub spec: ServiceSpec,
    /// By name, in its service's folder.
    pub files: BTreeMap<&'static str, String>,
}

pub type Programs = BTreeMap<&'static str, Program>;

/// What a node knows of itself.
#[derive(Default)]
pub struct Own<'a> {
    pub id: &'a str,
    /// Empty while it has none.
    pub address: &'a str,
    pub tunnel_key: [u8; 32],
    pub is_router: bool,
    pub has_gvisor: bool,
    /// In bytes.
    pub memory: u64,
    /// Each address, after the name of its link.
    pub links: Vec<(String, IpNet)>,
    /// Where the data disks that are mounted are, by name.
    pub disks: BTreeMap<String, PathBuf>,
    /// The names of those that its config sets.
    pub sysctls: Vec<String>,
}

struct Inputs<'a> {
    own: &'a Own<'a>,
    id: &'a str,
    address: IpAddr,
    settings: Settings,
    authority: &'a str,
    /// Certificates with their keys, by what they are for.
    identities: &'a BTreeMap<String, String>,
}

fn path(service: &str, file: &str) -> String {
    format!("{FOLDERS}/{service}/{file}")
}

impl Program {
    fn running(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        let spec =
            ServiceSpec { command, oom_score_adjust: Some(LAST_TO_BE_KILLED), ..ServiceSpec::default() };
        Self { spec, files: BTreeMap::new() }
    }

    fn own(arguments: &[&str]) -> Self {
        Self::running([&[ROLE_MANAGER_PATH, "kubernetes"], arguments].concat())
    }

    fn privileged(mut self) -> Self {
        self.spec.privileged = true;
        self
    }

    fn after(mut self, service: &str) -> Self {
        self.spec.after.push(service.into());
        self
    }

    fn listening(mut self, port: u16) -> Self {
        self.spec.health = Some(Health { tcp: Some(port), ..patient() });
        self
    }

    /// A file that the program reads again when it changes.
    fn file(mut self, name: &'static str, text: impl ToString) -> Self {
        self.files.insert(name, text.to_string());
        self
    }

    /// A file that it reads only when it starts.
    fn setting(mut self, name: &'static str, text: impl ToString) -> Self {
        let digest = self.spec.env.entry("ASHLAR_SETTINGS".into()).or_default();
        *digest = hex::encode(&Sha256::digest(digest.clone() + &text.to_string())[..8]);
        self.file(name, text)
    }
}

/// These programs are slow to answer on a busy machine, and a restart makes it busier.
fn patient() -> Health {
    Health { timeout: Some(Span::seconds(30)), start_timeout: Some(Span::seconds(600)), ..Health::default() }
}

impl Inputs<'_> {
    /// One of upstream's programs. The user's flags go in place of ours.
    fn upstream(&self, name: &str, flags: &[(&str, &str)]) -> Program {
        let mut all: BTreeMap<&str, &str> = flags.iter().copied().collect();
        let added = self.settings.flags.iter().filter(|((program, _), _)| program == name);
        all.extend(added.map(|((_, flag), value)| (&**flag, &**value)));
        let flags = all.into_iter().map(|(flag, value)| format!("--{flag}={value}"));
        Program::running([format!("/usr/bin/{name}")].into_iter().chain(flags))
    }

    /// Lets a Go program trust the public CAs, and the cluster's own list.
    fn trusting(&self, mut program: Program) -> Program {
        let folders = "/usr/share/ca-certificates/mozilla:/etc/ssl/certs";
        let variables = [("SSL_CERT_DIR", folders), ("SSL_CERT_FILE", CERTIFICATES_FILE)];
        program.spec.env.extend(variables.map(|(name, value)| (name.into(), value.into())));
        program.setting(CERTIFICATES_FILE, String::from_iter(self.settings.certificates.values().cloned()))
    }

    fn identity(&self, purpose: &str) -> &str {
        self.identities.get(purpose).map_or("", String::as_str)
    }

    fn identified(&self, program: Program, purpose: &str) -> Program {
        program.setting(AUTHORITY_FILE, self.authority).file(IDENTITY_FILE, self.identity(purpose))
    }

    /// Gives `program` a file "kubeconfig" for the API at a port of this node.
    fn client(&self, program: Program, purpose: &str, port: u16) -> Program {
        let cluster =
            json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority": AUTHORITY_FILE});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "own", "user": {"client-certificate": IDENTITY_FILE, "client-key": IDENTITY_FILE}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
            "current-context": "own",
        });
        self.identified(program, purpose).setting("kubeconfig", config)
    }

    fn proxy(&self) -> Program {
        let flags = [
            ("kubeconfig", &*path("kube-proxy", "kubeconfig")),
            ("hostname-override", self.id),
            ("bind-address", &self.address.to_string()),
            ("proxy-mode", "nftables"),
            ("cluster-cidr", &self.settings.pod_range.to_string()),
            ("nodeport-addresses", "0.0.0.0/0"),
        ];
        self.client(self.upstream("kube-proxy", &flags), "proxy", balancer::PORT).privileged()
    }
}

/// `has_pods` on a worker.
fn network(inputs: &Inputs, number: u32, has_pods: bool, peers: Vec<(&Entry, IpAddr)>) -> Option<Program> {
    let Inputs { settings, own, .. } = inputs;
    let controllers: Vec<_> = peers.iter().map(|(entry, _)| entry).filter(|entry| entry.controller).collect();
    let is_denied =
        !controllers.is_empty() && controllers.iter().all(|it| !it.serves_policies && it.id != own.id);
    let peer = |(entry, address): (&Entry, IpAddr)| {
        let key = entry.tunnel_key[..].try_into().ok().filter(|_| entry.id != own.id)?;
        Some(Peer { key, address, subnet: settings.pod_subnet(entry.pod_subnet)? })
    };
    let plan = network::Plan {
        key: own.tunnel_key,
        mtu: settings.mtu,
        subnet: settings.pod_subnet(number)?,
        pod_range: settings.pod_range,
        service_range: settings.service_range,
        peers: peers.into_iter().filter_map(peer).collect(),
        is_router: own.is_router,
        guards_pods: has_pods && !is_denied,
    };
    let program = inputs.identified(Program::own(&["network"]), "kubelet");
    Some(program.privileged().file(network::PLAN_FILE, json!(plan)))
}

/// The programs of the node's Kubernetes roles. A role has none until the cluster has given all that it needs.
pub fn programs(saved: &SavedMembership, own: &Own) -> Result<Programs> {
    let mut programs = Programs::new();
    let addresses = directory::addresses(saved, (own.id, own.address));
    // A link that is down, or not yet up, is no reason to restart anything.
    let mut entries = saved.directory.iter().flat_map(|directory| &directory.entries);
    let last_address = entries.find(|entry| entry.id == own.id).map_or("", |entry| &entry.address);
    let (Some(assignment), Some(credentials), Ok(address)) =
        (&saved.assignment, &saved.kubernetes, own.address.parse().or(last_address.parse()))
    else {
        return Ok(programs);
    };
    let Assignment { roles, seat, charter, settings, pod_subnet, .. } = assignment;
    let inputs = Inputs {
        own,
        id: own.id,
        address,
        settings: Settings::stored(&settings.clone().unwrap_or_default().values),
        authority: &credentials.authority,
        identities: &credentials.identities,
    };
    let may_run = |role: &str, purpose: &str| {
        roles.iter().any(|held| held == role) && !inputs.identity(purpose).is_empty()
    };
    // A learner's etcd serves no one.
    let keys = charter.as_ref().filter(|_| seat.as_ref().is_some_and(|seat| seat.voter));
    if let Some(keys) = keys.and_then(|charter| charter.kubernetes.as_ref())
        && may_run(KUBERNETES_CONTROLLER, "api")
    {
        programs.extend(controller::programs(&inputs, keys)?);
    }
    let is_controller = !programs.is_empty();
    let is_worker = may_run(WORKER, "kubelet");
    if is_worker {
        programs.extend(worker::programs(&inputs, is_controller));
    }
    if programs.is_empty() {
        return Ok(programs);
    }

    let entries = saved.directory.iter().flat_map(|directory| &directory.entries);
    let located: Vec<_> = entries.filter_map(|entry| Some((entry, *addresses.get(&*entry.id)?))).collect();
    let others = located.iter().filter(|(entry, _)| entry.controller && entry.id != own.id);
    let controllers = is_controller.then_some(address).into_iter().chain(others.map(|(_, address)| *address));
    let controllers: Vec<_> = controllers.map(|address| SocketAddr::new(address, API_PORT)).collect();
    let balancer = Program::own(&["balancer"]).file(balancer::SERVERS_FILE, json!(controllers));
    programs.insert("kube-balancer", balancer.file(AUTHORITY_FILE, inputs.authority));
    if inputs.settings.kube_proxy {
        programs.insert("kube-proxy", inputs.proxy());
    }
    if let Some(network) =
        network(&inputs, *pod_subnet, is_worker, located).filter(|_| inputs.settings.wireguard)
    {
        programs.insert("kube-network", network);
        // No pod may start before the rules that guard it are there.
        programs.entry("containerd").and_modify(|it| it.spec.after.push("kube-network".into()));
    }
    Ok(programs)
}

/// The two roles, each if `programs` has its services.
pub fn roles(programs: &Programs) -> [(&'static str, Option<Role>); 2] {
    let role = |is_controller: bool, needed: &str| {
        let belongs =
            |name: &&str| SHARED.contains(name) || controller::SERVICES.contains(name) == is_controller;
        let services = programs.iter().filter(|(name, _)| belongs(name));
        let services = services.map(|(name, program)| (name.to_string(), program.spec.clone())).collect();
        programs.contains_key(needed).then_some(Role { services })
    };
    [(KUBERNETES_CONTROLLER, role(true, "kube-apiserver")), (WORKER, role(false, "kubelet"))]
}
