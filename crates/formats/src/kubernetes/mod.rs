//! Kubernetes: its names and ports, and its part of a cluster's configuration.

pub mod oidc;
mod settings;
mod values;

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

pub use self::settings::Settings;
pub use self::values::AddressRange;

pub const LAYER: &str = "kubernetes";
pub const GVISOR_LAYER: &str = "gvisor";
pub const WORKER: &str = "kubernetes-worker";
pub const API_PORT: u16 = 6443;
pub const KUBELET_PORT: u16 = 10250;
/// The WireGuard link that carries pods' traffic between nodes, and its UDP port.
pub const POD_LINK: &str = "ashlar-pods";
pub const POD_TUNNEL_PORT: u16 = 7445;
/// In every API server's certificate, wherever it is reached.
pub const SERVER_NAME: &str = "kubernetes";
/// Archives that a worker gives to containerd before its kubelet starts.
pub const IMAGES_FOLDER: &str = "/usr/lib/ashlar/images";
/// Its host can never resolve, so it is never pulled from anywhere.
pub const SANDBOX_IMAGE: &str = "ashlar.invalid/sandbox:1";
/// What every key of these [`Settings`] begins with.
pub const PREFIX: &str = "kubernetes.";
/// The services that the layer's roles run. No other role may use these names.
pub const SERVICES: [&str; 16] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kubelet",
    "kube-proxy",
    "kube-balancer",
    "kube-network",
    "kube-dns",
    "kube-dns-address",
    "kube-images",
    "kube-pods",
    "kube-shutdown",
    "kube-volumes",
    "kube-addresses",
    "kube-api-address",
    "containerd",
];

/// A range's first host: a node among its pods, or the API among the Services.
pub fn first_host(range: Ipv4Net) -> Ipv4Addr {
    (range.network().to_bits() + 1).into()
}
