//! Turns a node's roles into services that it asks init to run, and serves the node's API.
//!
//! ```text
//!          ┌─ config ─→ roles ─ Declare ─→ init
//! init ────┼─ status ─→ node_key ─→ api, screen, cluster ─ assignment ─→ roles
//!          └─ config ─→ metrics, syslog
//! ```
//!
//! It holds nothing that init and the disk do not: it may be killed at any moment, and services keep running.
//! No part waits on another, and one that fails is started again alone.
//!
//! It wires the cluster and Kubernetes in, and may use every crate that runs on a node.

mod api;
mod backup;
mod cluster;
mod core_dumps;
mod debug;
mod gate;
mod init;
mod jobs;

mod metrics;
mod node_key;

mod roles;
mod screen;
mod syslog;
mod update;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ashlar_api::access::Gate;
use ashlar_api::identity::Identity;
use ashlar_cluster::agent::Agent;
use ashlar_daemon::{Host, task};
use ashlar_formats::control::{INSTALLING_PATH, SOCKET_PATH};
use ashlar_formats::image::ImageInfo;
use ashlar_formats::revocation::Revocations;
use ed25519_dalek::SigningKey;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::{self, PemObject};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};

use crate::init::Init;

/// What the parts share.
struct Node {
    image: Arc<ImageInfo>,
    host: Host,
    init: Init,
    api_address: SocketAddr,
    /// None until it is known whether /var will open.
    key: watch::Sender<Option<Identity>>,
    /// The key that the node goes by in a cluster. None until /var is open.
    secret: watch::Sender<Option<SigningKey>>,
    /// None until then too, and always in an image without the cluster layer.
    agent: watch::Sender<Option<Arc<Agent>>>,
    /// A client has asked for a shutdown, and should hear the answer before this process ends.
    owes_answer: AtomicBool,
    gate: watch::Sender<Gate>,
    revocations: watch::Sender<Revocations>,
    /// Held by whoever may be writing the inactive slot.
    idle_slot: Arc<Mutex<()>>,
}

/// The certificates in a node config's PEM text, however that is indented.
fn authorities(pem: &str) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    CertificateDer::pem_slice_iter(pem.lines().map(str::trim).collect::<Vec<_>>().join("\n").as_bytes())
        .collect()
}

impl Node {
    /// Where this process reaches its own API.
    fn own_api(&self) -> SocketAddr {
        let is_everywhere = self.api_address.ip().is_unspecified();
        if is_everywhere { (Ipv4Addr::LOCALHOST, self.api_address.port()).into() } else { self.api_address }
    }
    fn has_layer(&self, name: &str) -> bool {
        self.image.layers.iter().any(|layer| layer == name)
    }

    fn agent(&self) -> Option<Arc<Agent>> {
        self.agent.borrow().clone()
    }

    fn can_cluster(&self) -> bool {
        self.has_layer(ashlar_formats::cluster::LAYER)
    }
}

/// The parts, which run on the current runtime until that ends.
pub struct RoleManager(Arc<Node>);

impl RoleManager {
    /// Every path, init's socket included, is taken below `root`.
    pub fn start(image: ImageInfo, root: PathBuf, api_address: SocketAddr) -> Self {
        let host = Host::at(root);
        let node = Arc::new(Node {
            image: Arc::new(image),
            init: Init::at(host.path(SOCKET_PATH)),
            host,
            api_address,
            key: watch::Sender::new(None),
            secret: watch::Sender::new(None),
            agent: watch::Sender::new(None),
            owes_answer: AtomicBool::new(false),
            gate: watch::Sender::default(),
            revocations: watch::Sender::default(),
            idle_slot: Arc::default(),
        });
        task::supervise("revocations", node.clone(), gate::load);
        task::supervise("the node's names", node.clone(), gate::follow_names);
        task::supervise("node key", node.clone(), node_key::run);
        task::supervise("API", node.clone(), api::run);
        // The config is for the installed node: its ticket must not be spent, nor the question hidden by a status page.
        if node.host.path(INSTALLING_PATH).exists() {
            return Self(node);
        }
        task::supervise("roles", node.clone(), roles::run);
        if node.has_layer("jobs") {
            task::supervise("jobs", node.image.clone(), jobs::run);
        }
        if node.can_cluster() {
            task::supervise("cluster", node.clone(), cluster::run);
            task::supervise("beacon", node.clone(), cluster::beacon::listen);
        }
        task::supervise("update channel", node.clone(), update::channel::run);
        task::supervise("API check", node.clone(), update::check_api);
        task::supervise("shim", node.clone(), update::shim::run);
        task::supervise("metrics", node.clone(), metrics::run);
        task::supervise("syslog", node.clone(), syslog::run);
        task::supervise("status page", node.clone(), screen::run);
        Self(node)
    }

    /// Returns once the process may end.
    pub async fn finish(self) {
        if self.0.owes_answer.load(Ordering::Relaxed) {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

/// The service `kube-shutdown`. Init also stops it when its spec changes, which is no reason to stop pods.
pub async fn pass_shutdown_to_kubelet() -> anyhow::Result<()> {
    signal(SignalKind::terminate())?.recv().await;
    let status = Init::at(SOCKET_PATH.into()).status().await?;
    if status.shutting_down { ashlar_kubernetes::announce_shutdown() } else { Ok(()) }
}
