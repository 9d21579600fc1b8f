//! The certificates that a node's roles need, and an operator's.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ashlar_api::authority::Authority;
use ashlar_api::identity::generate_key;
use ashlar_api::tonic::Status;
use ashlar_api::v1::{KubeconfigRecord, KubernetesCredentials, KubernetesKeys, NodeRecord};
use ashlar_formats::cluster::KUBERNETES_CONTROLLER;
use ashlar_formats::kubernetes::{SERVER_NAME, first_host};

use super::pki::{self, Holder};
use super::rules::is_worker;
use crate::curator::records::{Records, address_of};
use crate::curator::rules::{Ruling, has_role};
use crate::curator::store::Open;
use crate::curator::{Curator, now};

/// All that Kubernetes's user in etcd may touch.
pub const ETCD_PREFIX: &str = "/registry";
pub const PROXY_USER: &str = "front-proxy";
/// It may touch nothing but the Lease of the API's address.
pub const API_ADDRESS_USER: &str = "ashlar:api-address";
const MASTERS: &str = "system:masters";
const ETCD_USER: &str = "kubernetes";
/// A certificate is renewed after a third of its life, and Kubernetes's clients look for a new one only every
/// five minutes.
const SHORTEST_LIFE: u64 = 600;

fn internal(error: impl ToString) -> Status {
    Status::internal(error.to_string())
}

/// An address is a node's own word, so its kubelet's certificate names it only where it can stand for nothing else.
fn sole_address(records: &Records, node: &NodeRecord) -> Option<String> {
    let (text, settings) = (address_of(node), records.settings_of(&node.id));
    let address: IpAddr = text.parse().ok()?;
    let is_the_clusters = match address.to_canonical() {
        IpAddr::V4(address) => {
            address.is_loopback() || settings.service_range.contains(&address) || settings.is_virtual(address)
        }
        IpAddr::V6(address) => address.is_loopback(),
    };
    let is_it =
        |other: &str| other.parse().is_ok_and(|other: IpAddr| other.to_canonical() == address.to_canonical());
    let is_shared =
        records.directory().entries.iter().any(|other| other.id != node.id && is_it(&other.address));
    (!is_the_clusters && !is_shared && !settings.api_names.iter().any(|name| is_it(name)))
        .then(|| text.into())
}

impl Curator {
    fn kubernetes_keys(&self) -> Ruling<&KubernetesKeys> {
        self.charter
            .kubernetes
            .as_ref()
            .ok_or_else(|| Status::data_loss("the cluster has no keys for Kubernetes"))
    }

    fn identities(
        &self,
        records: &Records,
        node: &NodeRecord,
        expires: u64,
    ) -> Result<BTreeMap<String, String>> {
        let (keys, settings, id) = (self.kubernetes_keys()?, &records.settings_of(&node.id), &node.id);
        let issue = |user: &str, group, serves| pki::issue(keys, Holder { user, group, serves }, expires);
        let mut all = vec![("proxy", issue("system:kube-proxy", None, Vec::new())?)];
        if is_worker(node) {
            let names = [id.clone()].into_iter().chain(sole_address(records, node)).collect();
            all.push(("kubelet", issue(&format!("system:node:{id}"), Some("system:nodes"), names)?));
        }
        if has_role(node, KUBERNETES_CONTROLLER) {
            let local = vec!["localhost".to_owned(), "127.0.0.1".into()];
            let in_cluster = ["", ".default", ".default.svc", &format!(".default.svc.{}", settings.domain)];
            let mut names =
                [&local[..], &settings.api_names, &in_cluster.map(|end| format!("{SERVER_NAME}{end}"))]
                    .concat();
            names.extend([
                id.clone(),
                first_host(settings.service_range).to_string(),
                address_of(node).into(),
            ]);
            if let Some(address) = settings.api_address {
                names.push(address.to_string());
                all.push(("api-address", issue(API_ADDRESS_USER, None, Vec::new())?));
            }
            names.retain(|name| !name.is_empty());
            let etcd = Authority::from_secret(&self.charter.etcd_authority_key)?
                .etcd_user(&generate_key()?, ETCD_USER)?;
            all.extend([
                ("api", issue("kube-apiserver", None, names)?),
                ("kubelets", issue("kube-apiserver", Some(MASTERS), Vec::new())?),
                ("manager", issue("system:kube-controller-manager", None, local.clone())?),
                ("scheduler", issue("system:kube-scheduler", None, local)?),
                ("front-proxy", pki::issue_for_proxy(keys, PROXY_USER, expires)?),
                ("etcd", etcd.certificate + &etcd.key),
                ("etcd-authority", etcd.authority),
            ]);
        }
        Ok(all.into_iter().map(|(purpose, pem)| (purpose.into(), pem)).collect())
    }

    pub(in crate::curator) async fn credentials_for(
        &self,
        Open { etcd, records }: &Open,
        node: &NodeRecord,
    ) -> Ruling<KubernetesCredentials> {
        if has_role(node, KUBERNETES_CONTROLLER) {
            // Until this is done, etcd would let any certificate touch any key.
            etcd.confine(ETCD_USER, ETCD_PREFIX).await?;
        } else if !is_worker(node) {
            return Err(Status::unavailable("this node has no role in Kubernetes"));
        }
        let lifetime_seconds = records.settings.certificate_lifetime.0.as_secs().max(SHORTEST_LIFE);
        Ok(KubernetesCredentials {
            authority: self.kubernetes_keys()?.authority.clone(),
            identities: self.identities(records, node, now() + lifetime_seconds).map_err(internal)?,
            lifetime_seconds,
            ..KubernetesCredentials::default()
        })
    }

    /// The authority's certificate, and one with its key for the controllers in this curator's process. They need
    /// no short life: that process holds the authority's own key.
    pub fn controller_credentials(&self) -> Result<(String, String)> {
        let holder = Holder { user: "ashlar:curator", group: Some(MASTERS), ..Holder::default() };
        let keys = self.kubernetes_keys()?;
        Ok((keys.authority.clone(), pki::issue(keys, holder, now() + 366 * 86_400)?))
    }

    /// The authority's certificate, and one with its key for an operator.
    pub(in crate::curator) fn admit(&self, record: &KubeconfigRecord) -> Ruling<(String, String)> {
        let (keys, holder) = (self.kubernetes_keys()?, Holder { user: &record.user, ..Holder::default() });
        Ok((keys.authority.clone(), pki::issue(keys, holder, record.expires).map_err(internal)?))
    }
}

#[test]
fn a_kubelet_cannot_get_a_certificate_for_anothers_address() {
    use crate::curator::records::Change;
    use crate::curator::rules::tests::{cluster, id};

    let mut records = cluster(1);
    let mut claim = |n: usize, address: &str| {
        let mut node = NodeRecord::clone(&records.nodes[&id(n)]);
        node.report.as_mut().unwrap().address = address.into();
        records.apply(&Change::node(node.clone(), String::new()));
        sole_address(&records, &node).is_some()
    };
    assert!(claim(0, "192.0.2.1") && claim(1, "192.0.2.2"));
    assert!(
        ["192.0.2.1", "::ffff:192.0.2.1", "127.0.0.1", "10.96.0.1"].iter().all(|address| !claim(1, address))
    );
}
