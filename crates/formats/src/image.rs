//! What an image knows about itself, and where its parts lie.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node_config::NodeConfig;
use crate::service::Role;
use crate::signed::PublicKey;

pub const FORMAT: u32 = 1;

/// In the root: [`ImageInfo`], as JSON.
pub const INFO_PATH: &str = "/usr/lib/ashlar/image.json";
/// In the root, optionally: the users and groups that packages declare, as /etc/passwd and /etc/group have them.
pub const IMAGE_USERS: &str = "/usr/lib/ashlar/passwd";
pub const IMAGE_GROUPS: &str = "/usr/lib/ashlar/group";
pub const ROLE_MANAGER_PATH: &str = "/usr/lib/ashlar/role-manager";
/// In the root and the initramfs: a link to init, which the kernel runs when it wants a module.
pub const MODPROBE_PATH: &str = "/sbin/modprobe";

/// On the ESP: the signed release manifest.
pub const ESP_RELEASE: &str = "ashlar/release.json";
/// On the ESP, optionally: a signed node config.
pub const ESP_NODE_CONFIG: &str = "ashlar/node-config.json";
/// The fw_cfg item that may hold a signed node config.
pub const FW_CFG_NODE_CONFIG: &str = "opt/ashlar/node-config";

/// The TCP port of the node's API.
pub const API_PORT: u16 = 7443;

/// Part of the verified root, so a node can trust all of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageInfo {
    pub format: u32,
    pub name: String,
    pub version: String,
    /// Seconds since 1970. Every date in the image, and the earliest that a node's clock may be.
    pub epoch: u64,
    pub layers: Vec<String>,
    /// The version of Kubernetes, if there is one and it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubernetes: Option<String>,
    /// The same of etcd.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd: Option<String>,
    pub trust: Trust,
    /// Bytes for each root slot. Without it: the larger of 2 GiB and twice the root.
    pub slot_size: Option<u64>,
    /// Modules to load at every boot, whether or not a device asks for them.
    pub load_modules: Vec<String>,
    pub roles: BTreeMap<String, Role>,
    /// What a node does until it is given a config of its own.
    pub node: NodeConfig,
}

/// The keys are lists so that an update can rotate them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    pub release: Vec<PublicKey>,
    pub owner: Vec<PublicKey>,
    /// An age recipient, `age1…`.
    pub recovery: String,
    /// The names of the certificates that were revoked when the image was built.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub revoked: Vec<String>,
}
