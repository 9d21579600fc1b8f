//! The pod network: one WireGuard link to all other nodes, and a routed veth pair for each pod.
//!
//! All of it lives in the kernel, so traffic flows on while this service is down. A node has the first address
//! of its own subnet on the link, which is how one without pods reaches them.

mod guard;
mod host_ports;
mod policy;

use std::fmt::Write;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use ashlar_cluster::agent::control_plane::derived;
use ashlar_formats::kubernetes::first_host;
use ashlar_formats::node_config::NodeConfig;
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::SigningKey;
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use self::guard::Guard;
use super::{COMMAND_LIMIT, command, replace};

pub const PLAN_FILE: &str = "plan.json";
/// What /etc/cni/net.d links to.
pub const CNI_CONFIGS: &str = "/var/lib/cni/net.d";
pub const IP: &str = "/usr/bin/ip";
/// Has a file for each pod's address. It is in /run, because no pod's sandbox outlives a boot.
pub const LEASES: &str = "/run/cni/ashlar";
const NFT: &str = "/usr/sbin/nft";
const CNI_CONFIG: &str = "10-ashlar.conflist";
const LINK: &str = ashlar_formats::kubernetes::POD_LINK;
const PORT: u16 = ashlar_formats::kubernetes::POD_TUNNEL_PORT;
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
const REPAIR_EVERY: Duration = Duration::from_secs(180);

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Plan {
    #[serde(with = "hex")]
    pub key: [u8; 32],
    pub mtu: u16,
    pub subnet: Ipv4Net,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    pub peers: Vec<Peer>,
    /// The node's config turns forwarding on, so it is meant to route other traffic too.
    #[serde(default)]
    pub is_router: bool,
    /// It is a worker, and can read the network policies.
    pub guards_pods: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Peer {
    #[serde(with = "hex")]
    pub key: [u8; 32],
    pub address: IpAddr,
    pub subnet: Ipv4Net,
}

/// Its scalar is the node's X25519 key.
pub fn tunnel_key(node_key: &SigningKey) -> SigningKey {
    derived(node_key, "wireguard")
}

pub fn is_router(config: &NodeConfig) -> bool {
    ["net.ipv4.ip_forward", "net.ipv4.conf.all.forwarding"]
        .iter()
        .any(|key| config.sysctls.get(*key).is_some_and(|on| on == "1"))
        || config.firewall.as_ref().is_some_and(|firewall| firewall.forwards())
}

/// Loads `rules` in one transaction.
pub async fn nft(rules: &str) -> Result<()> {
    command(&[NFT, "--file", "-"], rules, COMMAND_LIMIT).await.map(drop)
}

/// Rules that delete a table, if it is there.
pub fn removal(table: &str) -> String {
    format!("table {table} {{}}\ndelete table {table}\n")
}

fn link_exists() -> bool {
    Path::new("/sys/class/net").join(LINK).exists()
}

impl Plan {
    fn links(&self, exists: bool) -> String {
        let Self { mtu, pod_range, service_range, .. } = self;
        let (own, add) = (first_host(self.subnet), format!("link add {LINK} type wireguard\n"));
        // The route for Services carries nothing, but without one a node with no gateway could not call them.
        format!(
            "{}link set {LINK} mtu {mtu} up\n\
             address replace {own}/32 dev {LINK}\n\
             route replace {pod_range} dev {LINK} src {own}\n\
             route replace {service_range} dev {LINK} src {own}\n",
            if exists { "" } else { &add }
        )
    }

    fn tunnels(&self) -> String {
        let mut text =
            format!("[Interface]\nPrivateKey={}\nListenPort={PORT}\n", BASE64_STANDARD.encode(self.key));
        for Peer { key, address, subnet } in &self.peers {
            let (key, endpoint) = (BASE64_STANDARD.encode(key), SocketAddr::new(*address, PORT));
            let _ = writeln!(text, "[Peer]\nPublicKey={key}\nEndpoint={endpoint}\nAllowedIPs={subnet}");
        }
        text
    }

    /// Pods leave with the node's address, and the node's neighbours reach them only through a Service.
    fn rules(&self) -> String {
        let pods = self.pod_range;
        let from_outside = format!(r#"iifname != "{LINK}" iifname != "veth*""#);
        let to_outside = format!(r#"oifname != "{LINK}" oifname != "veth*""#);
        // Forwarding is on for the sake of pods and Services, and must not join the node's networks to each other.
        let transit = if self.is_router { "accept" } else { "jump only_services" };
        // `ct status` matches no packet that conntrack does not track, so those need rules of their own.
        format!(
            r#"table ip ashlar {{}}
delete table ip ashlar
table ip ashlar {{
    chain leave {{
        type nat hook postrouting priority srcnat + 10
        ip saddr {pods} ip daddr != {pods} fib daddr type != local masquerade
    }}
    chain only_services {{
        ct state invalid,untracked drop
        ct status & dnat == 0 drop
    }}
    chain enter {{
        type filter hook forward priority filter
        ip daddr {pods} {from_outside} ct state invalid,untracked,new jump only_services
        {from_outside} {to_outside} {transit}
    }}
}}
"#
        )
    }

    /// Plugins that others have chained after ours in `old` stay.
    fn cni(&self, old: &Value) -> Value {
        let addresses = json!({
            "type": "host-local",
            "dataDir": "/run/cni",
            "ranges": [[{"subnet": self.subnet}]],
            "routes": [{"dst": "0.0.0.0/0"}],
        });
        let plugin = json!({"type": "ptp", "mtu": self.mtu, "ipam": addresses});
        let chained =
            crate::client::items(old, "/plugins").iter().filter(|other| other["type"] != plugin["type"]);
        let plugins: Vec<_> = [&plugin].into_iter().chain(chained).collect();
        json!({"cniVersion": "1.0.0", "name": "ashlar", "plugins": plugins})
    }

    async fn apply(&self) -> Result<()> {
        nft(&self.rules()).await?;
        fs::write(FORWARDING, "1")?;
        command(&[IP, "-batch", "-"], &self.links(link_exists()), COMMAND_LIMIT).await?;
        command(&["/usr/bin/wg", "syncconf", LINK, "/dev/stdin"], &self.tunnels(), COMMAND_LIMIT).await?;
        let path = Path::new(CNI_CONFIGS).join(CNI_CONFIG);
        let old = crate::read_json(&path.to_string_lossy()).unwrap_or_default();
        if old != self.cni(&old) {
            fs::create_dir_all(CNI_CONFIGS)?;
            replace(&path, &self.cni(&old).to_string())?;
        }
        Ok(())
    }
}

pub async fn run() -> Result<()> {
    let (mut applied, mut guard) = (None::<(Vec<u8>, Plan, Instant)>, Guard::default());
    loop {
        // A role that was taken away leaves no plan, and this service is about to be stopped.
        if let Ok(text) = fs::read(PLAN_FILE) {
            match applied.as_ref().filter(|(known, _, when)| *known == text && when.elapsed() < REPAIR_EVERY)
            {
                Some((_, plan, _)) => guard.follow(plan).await?,
                None => {
                    let plan: Plan = serde_json::from_slice(&text)?;
                    // First, since the rest turns forwarding on.
                    guard.repair(&plan).await?;
                    plan.apply().await?;
                    applied = Some((text, plan, Instant::now()));
                }
            }
        }
        sleep(Duration::from_millis(250)).await;
    }
}

/// Takes away what this service made, and the service proxy's rules unless that still runs.
pub(super) async fn remove(keep_proxy: bool, is_router: bool) -> Result<()> {
    let _ = fs::remove_file(Path::new(CNI_CONFIGS).join(CNI_CONFIG));
    if link_exists() {
        if !is_router {
            fs::write(FORWARDING, "0")?;
        }
        let tables = ["ip ashlar", guard::TABLE, "ip kube-proxy", "ip6 kube-proxy"].map(removal);
        nft(&tables[..if keep_proxy { 2 } else { 4 }].concat()).await?;
        command(&[IP, "link", "delete", LINK], "", COMMAND_LIMIT).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
