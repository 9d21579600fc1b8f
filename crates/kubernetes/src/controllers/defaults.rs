//! The objects that a cluster has without being asked: rights for its own services, its classes, and etcd's quota.

use std::time::Duration;

use anyhow::Result;
use ashlar_cluster::curator::kubernetes::{API_ADDRESS_USER, is_worker};
use ashlar_cluster::curator::{Curator, plain};
use ashlar_formats::kubernetes::GVISOR_LAYER;
use ashlar_formats::units::ByteSize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::nodes::GVISOR_LABEL;
use super::unless_refused;
use super::volumes::{CLASS, PROVISIONER};
use crate::addresses::API_LEASE;
use crate::client::{Client, Error, Method, text};
use crate::election::LEASES;

const RBAC: &str = "rbac.authorization.k8s.io";
const ADMISSION: &str = "admissionregistration.k8s.io/v1";
const QUOTA_POLICY: &str = "ashlar-etcd-quota";
const LOOK_EVERY: Duration = Duration::from_secs(10);
const REPAIR_EVERY: Duration = Duration::from_secs(300);

/// The path of its collection, and its fields.
#[derive(PartialEq)]
struct Object(String, Value);

impl Object {
    /// `plural` may begin with a namespace's path.
    fn new(version: &str, plural: &str, kind: &str, name: &str, mut fields: Value) -> Self {
        (fields["apiVersion"], fields["kind"], fields["metadata"]["name"]) =
            (version.into(), kind.into(), name.into());
        Self(format!("/apis/{version}/{plural}"), fields)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.0, text(&self.1, "/metadata/name"))
    }

    /// It does not force, so a field that an administrator has changed stays so.
    async fn apply(&self, client: &Client) -> Result<(), Error> {
        let answer =
            client.send(Method::PATCH, &format!("{}?fieldManager=ashlar", self.path()), &self.1).await;
        unless_refused(&self.path(), answer)
    }
}

/// A role with `rules`, and its binding to `subject`. `scope` is empty for the whole cluster.
fn right(scope: &str, name: &str, (kind, subject): (&str, &str), rules: Value) -> [Object; 2] {
    let role = if scope.is_empty() { "ClusterRole" } else { "Role" };
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": role, "name": name},
        "subjects": [{"apiGroup": RBAC, "kind": kind, "name": subject}],
    });
    [(role.to_owned(), json!({"rules": rules})), (format!("{role}Binding"), binding)].map(|(kind, fields)| {
        Object::new(
            &format!("{RBAC}/v1"),
            &format!("{scope}{}s", kind.to_ascii_lowercase()),
            &kind,
            name,
            fields,
        )
    })
}

pub async fn grant_rights(client: &Client) -> Result<(), Error> {
    let read = |group, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let for_policies =
        json!([read("", &["pods", "namespaces"]), read("networking.k8s.io", &["networkpolicies"])]);
    let lease = json!([{
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "resourceNames": [API_LEASE.name],
        "verbs": ["get", "update"],
    }]);
    let rights = [
        right("", "ashlar-network-policies", ("Group", "system:nodes"), for_policies),
        right("namespaces/kube-system/", API_LEASE.name, ("User", API_ADDRESS_USER), lease),
    ];
    for object in rights.iter().flatten() {
        object.apply(client).await?;
    }
    // The right to create cannot be limited to one name.
    unless_refused(
        API_LEASE.name,
        client.send(Method::POST, LEASES, &json!({"metadata": {"name": API_LEASE.name}})).await,
    )
}

fn storage_class(is_default: bool) -> Object {
    let fields = json!({
        "metadata": {"annotations": {"storageclass.kubernetes.io/is-default-class": is_default.to_string()}},
        "provisioner": PROVISIONER,
        "volumeBindingMode": "WaitForFirstConsumer",
        "allowVolumeExpansion": true,
    });
    Object::new("storage.k8s.io/v1", "storageclasses", "StorageClass", CLASS, fields)
}

fn runtime_class() -> Object {
    let fields = json!({"handler": GVISOR_LAYER, "scheduling": {"nodeSelector": {GVISOR_LABEL: "true"}}});
    Object::new("node.k8s.io/v1", "runtimeclasses", "RuntimeClass", GVISOR_LAYER, fields)
}

/// Refuses new objects, but for those by which running workloads heal and the cluster works.
fn quota_policy(quota: u64) -> [Object; 2] {
    let creating = |groups: &[&str], resources: &[&str]| json!({"apiGroups": groups, "apiVersions": ["*"], "operations": ["CREATE"], "resources": resources});
    let own_groups =
        ["coordination.k8s.io", "discovery.k8s.io", "authentication.k8s.io", "authorization.k8s.io"];
    let message = format!(
        "etcd is over its quota of {}; delete objects, or raise it with `ashlar cluster config set etcd_quota=SIZE`",
        ByteSize(quota)
    );
    let policy = json!({"spec": {
        "matchConstraints": {
            "resourceRules": [creating(&["*"], &["*"])],
            "excludeResourceRules": [creating(&own_groups, &["*"]), creating(&[""], &["pods", "bindings", "nodes"])],
        },
        "validations": [{"expression": "false", "message": message, "reason": "Forbidden"}],
    }});
    let binding = json!({"spec": {"policyName": QUOTA_POLICY, "validationActions": ["Deny"]}});
    [
        Object::new(
            ADMISSION,
            "validatingadmissionpolicies",
            "ValidatingAdmissionPolicy",
            QUOTA_POLICY,
            policy,
        ),
        Object::new(
            ADMISSION,
            "validatingadmissionpolicybindings",
            "ValidatingAdmissionPolicyBinding",
            QUOTA_POLICY,
            binding,
        ),
    ]
}

pub async fn reconcile(curator: &Curator, client: &Client) -> Result<()> {
    let (mut applied, mut since) = (Vec::new(), Instant::now());
    loop {
        let records = curator.store().current().map_err(plain)?.records;
        let mut wanted = vec![storage_class(records.kubernetes.default_storage_class)];
        let workers = records.nodes.values().filter(|node| is_worker(node));
        wanted.extend(workers.flat_map(|node| &node.report).any(|it| it.has_gvisor).then(runtime_class));
        let Ok((used, quota)) = curator.etcd_usage().await else {
            sleep(LOOK_EVERY).await;
            continue;
        };
        wanted.extend(quota_policy(quota).into_iter().filter(|_| used > quota));
        let is_due = since.elapsed() > REPAIR_EVERY;
        if is_due {
            grant_rights(client).await?;
        }
        if is_due || wanted != applied {
            for object in &wanted {
                object.apply(client).await?;
            }
            if used > quota {
                log::error!(
                    "etcd holds {}, over its quota of {}; Kubernetes takes no new objects",
                    ByteSize(used),
                    ByteSize(quota)
                );
            }
            for object in quota_policy(quota).iter().filter(|_| used <= quota) {
                unless_refused(QUOTA_POLICY, client.send(Method::DELETE, &object.path(), &json!({})).await)?;
            }
            (applied, since) = (wanted, Instant::now());
        }
        sleep(LOOK_EVERY).await;
    }
}
