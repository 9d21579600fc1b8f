//! A cluster of host processes: the real role manager, curator, etcd and CLI, around a made-up init.
//!
//! Each node has a loopback address of its own. Its services run in a mount namespace in which its own hosts
//! file is the only source of names, so nothing asks this machine's name server.

#![allow(dead_code, reason = "the benchmark uses this too, and each needs only a part")]

#[path = "../../../role-manager/tests/host_node/mod.rs"]
mod host_node;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use ashlar_formats::cluster::node_id;
use ashlar_formats::control::{Reply, Request};
use ashlar_formats::image::{API_PORT, ImageInfo, ROLE_MANAGER_PATH};
use ashlar_formats::node_config::ConfigRequest;
use ashlar_formats::service::{ServiceSpec, Services};
use ashlar_formats::status::{ServiceState, ServiceStatus};
use ashlar_formats::storage::VolumeState;
use ashlar_image_builder::keys;
use ed25519_dalek::SigningKey;
use host_node::{HostNode, Init};
use serde_json::{Value, json};
use tempfile::TempDir;

const ASHLAR: &str = env!("CARGO_BIN_EXE_ashlar");

pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(150);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(200));
    }
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// What init would run.
#[derive(Default)]
pub struct Supervisor {
    pub roles: Vec<String>,
    pub wanted: Services,
    /// Services that are kept from starting.
    pub held: Vec<String>,
    running: BTreeMap<String, (ServiceSpec, Child)>,
    /// How often each has exited since its spec last changed.
    failures: BTreeMap<String, u32>,
}

impl Supervisor {
    fn reconcile(&mut self, root: &Path, init: &Init) {
        self.running.retain(|name, (spec, child)| {
            let is_wanted = self.wanted.get(name) == Some(spec);
            let keep = is_wanted && matches!(child.try_wait(), Ok(None));
            let failures = self.failures.entry(name.clone()).or_default();
            *failures = if is_wanted { *failures + u32::from(!keep) } else { 0 };
            keep || child.kill().and_then(|()| child.wait()).is_err()
        });
        for (name, spec) in self.wanted.iter().filter(|(name, _)| !self.held.contains(name)) {
            self.running.entry(name.clone()).or_insert_with(|| (spec.clone(), spawn(root, name, spec)));
        }
        let status = |name: &String, child: &Child| ServiceStatus {
            failures: self.failures.get(name).copied().unwrap_or(0),
            state: ServiceState::Healthy,
            pid: Some(child.id()),
            ..Default::default()
        };
        let services: BTreeMap<_, _> =
            self.running.iter().map(|(name, (_, child))| (name.clone(), status(name, child))).collect();
        init.status.send_if_modified(|status| {
            let changed = status.services != services || status.roles != self.roles;
            (status.services, status.roles, status.ready) = (services, self.roles.clone(), true);
            changed
        });
    }
}

fn spawn(root: &Path, name: &str, spec: &ServiceSpec) -> Child {
    let folder = root.join("var/lib/services").join(name);
    fs::create_dir_all(&folder).unwrap();
    let role_manager = Path::new(ASHLAR).with_file_name("ashlar-role-manager");
    assert!(role_manager.exists(), "run `cargo build --workspace` first");
    let on_host = |word: &String| match &**word {
        ROLE_MANAGER_PATH => role_manager.clone(),
        word => PathBuf::from(word.strip_prefix("/usr/bin/").unwrap_or(word)),
    };
    let mut words = spec.command.clone();
    // These would change the network. A test that has one of its own starts them itself.
    if ["kube-proxy", "kube-network", "kube-balancer", "kube-api-address"].contains(&name) {
        words = vec!["sleep".into(), "3600".into()];
    }
    // A small disk, as far as etcd can tell.
    let quota = spec.env.get("ASHLAR_QUOTA").filter(|quota| *quota != "0");
    words.extend(quota.map(|quota| format!("--quota-backend-bytes={quota}")));
    let script = r#"mount --bind "$0/hosts" /etc/hosts && mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf &&
        exec setpriv --pdeathsig KILL "$@""#;
    let log = fs::File::options().append(true).create(true).open(root.join("log")).unwrap();
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "sh", "-c", script])
        .arg(root)
        .args(words.iter().map(on_host));
    command
        .envs(&spec.env)
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log)
        .spawn()
        .unwrap()
}

pub struct Node {
    pub host: HostNode,
    pub supervisor: Arc<Mutex<Supervisor>>,
    pub id: String,
}

impl Node {
    pub fn address(&self) -> IpAddr {
        self.host.api.ip()
    }

    pub fn key(&self) -> SigningKey {
        let stored: Value = eventually("the node's key", || {
            serde_json::from_slice(&fs::read(self.host.path("/var/lib/ashlar/node-key")).ok()?).ok()
        });
        SigningKey::from_bytes(&hex::FromHex::from_hex(stored["secret"].as_str().unwrap()).unwrap())
    }

    pub fn pid(&self, service: &str) -> Option<u32> {
        self.host.init.status.borrow().services.get(service)?.pid
    }

    pub fn hosts(&self) -> String {
        fs::read_to_string(self.host.path("/hosts")).unwrap()
    }

    /// What its status says of its cluster. Null if nothing.
    pub fn standing(&self) -> Value {
        let last = self.host.sent("/report").into_iter().rfind(|report| report["part"] == "cluster");
        last.map(|report| report["problem"].clone()).unwrap_or_default()
    }

    pub fn restore(&self, file: &str) -> String {
        format!(
            "cluster restore {file} --node {} --fingerprint {} --yes",
            self.address(),
            self.host.announced_key(0)
        )
    }

    pub fn revision(&self) -> u64 {
        let answer = self.etcdctl().args(["get", "x", "-w", "json"]).output().unwrap().stdout;
        serde_json::from_slice::<Value>(&answer).unwrap()["header"]["revision"].as_u64().unwrap()
    }

    pub fn has_etcd_data(&self) -> bool {
        let mut entries =
            fs::read_dir(self.host.path("/var/lib/services/etcd")).into_iter().flatten().flatten();
        // The socket of etcd's HTTP listener holds nothing.
        entries.any(|entry| entry.file_name() != "http:0")
    }

    /// Every process is killed at once.
    pub fn power_off(&mut self) {
        self.host.stop_role_manager();
        let mut supervisor = self.supervisor.lock().unwrap();
        (supervisor.roles, supervisor.wanted) = Default::default();
        supervisor.reconcile(&self.host.path("/"), &self.host.init);
        fs::write(self.host.path("/hosts"), "").unwrap();
    }

    pub fn power_on(&mut self) {
        self.power_on_at(self.address());
    }

    pub fn power_on_at(&mut self, address: IpAddr) {
        self.host.api = (address, API_PORT).into();
        self.host.init.status.send_modify(|status| status.network.addresses = vec![address]);
        self.host.restart_role_manager();
    }

    /// Etcd's own client, with this member's certificate.
    pub fn etcdctl(&self) -> Command {
        let mut command = Command::new("etcdctl");
        command
            .current_dir(self.host.path("/var/lib/services/etcd"))
            .arg(format!("--endpoints=https://{}:2379", self.address()));
        command.args([
            "--cert=certificate.pem",
            "--key=key.pem",
            "--insecure-skip-tls-verify",
            "--command-timeout=30s",
        ]);
        command
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.power_off();
        if thread::panicking() {
            let log = fs::read_to_string(self.host.path("/log")).unwrap_or_default();
            let end: Vec<_> =
                log.lines().rev().take(25).map(|line| &line[..line.floor_char_boundary(300)]).collect();
            eprintln!("--- {} ---\n{}", self.id, end.into_iter().rev().collect::<Vec<_>>().join("\n"));
        }
    }
}

/// An operator with a project.
pub struct Desk {
    folder: TempDir,
    image: ImageInfo,
    network: [u8; 2],
    addresses: AtomicU8,
}

impl Desk {
    pub fn new() -> Self {
        static DESKS: AtomicU8 = AtomicU8::new(0);
        let [.., high, low] = std::process::id().to_be_bytes();
        let network = [1 + (high % 15) * 16 + DESKS.fetch_add(1, Ordering::Relaxed) % 16, low];
        let role = |name: &str| json!({ "services": { name: { "command": ["/bin/sleep", "3600"] } } });
        let roles =
            serde_json::from_value(json!({ "consensus-member": {}, "web": role("httpd"), "db": role("pg") }))
                .unwrap();
        let image = ImageInfo {
            name: "demo".into(),
            version: "1".into(),
            layers: vec!["cluster".into()],
            roles,
            ..ImageInfo::default()
        };
        let mut desk = Self { folder: TempDir::new().unwrap(), image, network, addresses: AtomicU8::new(1) };
        assert!(
            Command::new(ASHLAR)
                .args(["new", "--with", "cluster"])
                .arg(desk.project())
                .output()
                .unwrap()
                .status
                .success()
        );
        let keys = keys::Keys::load(&desk.project(), &Default::default());
        desk.image.trust.recovery = keys.unwrap().trust().recovery;
        desk.image.trust.owner = vec![(&keys::owner_key(&desk.project()).unwrap()).into()];
        desk
    }

    /// Its first node is a controller. No node can be a worker.
    pub fn with_kubernetes() -> Self {
        let mut desk = Self::new();
        desk.image.layers.push("kubernetes".into());
        desk.image.roles.insert("kubernetes-controller".into(), Default::default());
        desk
    }

    pub fn project(&self) -> PathBuf {
        self.folder.path().join("demo")
    }

    pub fn new_address(&self) -> IpAddr {
        [127, self.network[0], self.network[1], self.addresses.fetch_add(1, Ordering::Relaxed)].into()
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(ASHLAR);
        command.current_dir(self.project()).args(line.split_whitespace()).stdin(Stdio::null());
        // Every node here is the test's own.
        command.args(
            ["--via", "locate", "--node 127."]
                .iter()
                .any(|word| line.contains(word))
                .then_some("--trust-new"),
        );
        command.envs(["XDG_STATE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, self.folder.path())));
        command
    }

    pub fn ok(&self, line: &str) -> String {
        let Output { status, stdout, stderr } = self.command(line).output().unwrap();
        assert!(status.success(), "{line}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    pub fn refused(&self, line: &str, cause: &str) {
        let Output { status, stderr, .. } = self.command(line).output().unwrap();
        let said = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(1) && said.contains(cause), "{line}: {status}: {said}");
    }

    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    /// Null if the cluster does not list it.
    pub fn describe(&self, node: &Node) -> Value {
        let nodes = self.json("cluster nodes");
        nodes.as_array().unwrap().iter().find(|listed| listed["id"] == node.id).cloned().unwrap_or_default()
    }

    pub fn votes(&self, node: &Node) -> bool {
        matches!(self.describe(node)["consensus"].as_str(), Some("voter" | "leader"))
    }

    pub fn boot(&self, hostname: &str, config: &str) -> Node {
        let host = HostNode::without_role_manager(self.image.clone(), VolumeState::Mounted);
        let (root, supervisor) = (host.path("/"), Arc::new(Mutex::new(Supervisor::default())));
        fs::write(root.join("nsswitch.conf"), "hosts: files\n").unwrap();
        fs::write(root.join("hosts"), "").unwrap();
        host.init.config.send_replace(toml::from_str(config).unwrap());
        host.init.status.send_modify(|status| status.network.hostname = hostname.into());

        let (declared, hosts) = (supervisor.clone(), root.join("hosts"));
        *host.init.answerer.lock().unwrap() = Some(Box::new(move |request| {
            match request {
                Request::Declare { roles, services } => {
                    let mut declared = declared.lock().unwrap();
                    (declared.roles, declared.wanted) = (roles.clone(), services.clone());
                }
                Request::Hosts(all) => {
                    let lines = all.iter().map(|host| format!("{} {}\n", host.address, host.names.join(" ")));
                    fs::write(&hosts, lines.collect::<String>()).unwrap();
                }
                Request::Config(ConfigRequest::Assess(_) | ConfigRequest::Confirm { .. }) => return None,
                Request::Update(_) | Request::Config(_) | Request::Report { .. } => {}
                _ => return None,
            }
            Some(Reply::Ok(Value::Null))
        }));
        let (watched, init) = (Arc::downgrade(&supervisor), Arc::downgrade(&host.init));
        thread::spawn(move || {
            while let (Some(supervisor), Some(init)) = (watched.upgrade(), init.upgrade()) {
                supervisor.lock().unwrap().reconcile(&root, &init);
                drop((supervisor, init));
                thread::sleep(Duration::from_millis(200));
            }
        });
        let mut node = Node { host, supervisor, id: String::new() };
        node.power_on_at(self.new_address());
        node.id = node_id(&(&node.key()).into());
        node
    }

    /// `more` is for the [cluster.bootstrap] table.
    pub fn found(&self, more: &str) -> Node {
        let first =
            self.boot("first", &format!("{}election_timeout = '1s'\n{more}", self.ok("cluster bootstrap")));
        until("the first node", || {
            self.command(&format!("cluster nodes --via {}", first.address()))
                .output()
                .unwrap()
                .status
                .success()
        });
        self.ok("cluster config set heartbeat_interval=1s unhealthy_after=8s");
        until("the first node to be up", || self.describe(&first)["state"] == "up");
        first
    }

    /// A node that a ticket with these options approves.
    pub fn join(&self, hostname: &str, options: &str) -> Node {
        let node = self.boot(hostname, &self.ok(&format!("cluster ticket --approve --uses 1 {options}")));
        until("a node to be up", || self.describe(&node)["state"] == "up");
        node
    }

    pub fn three_members(&self) -> [Node; 3] {
        let nodes = [self.found(""), self.join("second", ""), self.join("third", "")];
        // Both at once.
        for node in &nodes[1..] {
            self.ok(&format!("cluster role add {} consensus-member", node.id));
        }
        until("three voters", || nodes.iter().all(|node| self.votes(node)));
        nodes
    }

    pub fn leader(&self, nodes: &[Node]) -> usize {
        eventually("a leader", || nodes.iter().position(|node| self.describe(node)["consensus"] == "leader"))
    }
}
