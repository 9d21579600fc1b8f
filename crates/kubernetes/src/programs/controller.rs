//! The API server and its address, the controller manager and the scheduler. Each runs unprivileged, with only its own keys.

use anyhow::Result;
use ashlar_api::v1::KubernetesKeys;
use ashlar_cluster::curator::kubernetes::{ETCD_PREFIX, PROXY_USER, pki};
use ashlar_cluster::etcd::{self, CLIENT_PORT};
use ashlar_formats::kubernetes::{API_PORT, oidc};
use ashlar_formats::service::Health;
use ashlar_formats::units::Span;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{AUTHORITY_FILE, IDENTITY_FILE, Inputs, Program, patient};
use crate::addresses;

pub const SERVICES: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-api-address"];

/// Who did what to which object, without its contents. Of the cluster's own chatter, only what touches Secrets.
fn audit_policy() -> Value {
    let core = |resources: &[&str]| json!({"group": "", "resources": resources});
    let own =
        ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler", "system:kube-proxy"];
    let reads = ["get", "list", "watch"];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "Metadata", "resources": [core(&["secrets"])]},
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version"]},
            {"level": "None", "resources": [{"group": "coordination.k8s.io"}], "verbs": ["get", "update"]},
            {"level": "None", "users": own, "verbs": reads},
            {"level": "None", "userGroups": ["system:nodes"], "verbs": reads},
            {"level": "Metadata"},
        ],
    })
}

fn admission(level: &str) -> Value {
    let pod_security = json!({
        "apiVersion": "pod-security.admission.config.k8s.io/v1",
        "kind": "PodSecurityConfiguration",
        // The warning is what tells the author of a Deployment, whose pods are refused only later.
        "defaults": {"enforce": level, "warn": level},
        "exemptions": {"namespaces": ["kube-system"]},
    });
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "AdmissionConfiguration",
        "plugins": [{"name": "PodSecurity", "configuration": pod_security}],
    })
}

fn api_server(inputs: &Inputs, keys: &KubernetesKeys) -> Result<Program> {
    let flags = [
        ("admission-control-config-file", "admission.json"),
        ("advertise-address", &inputs.address.to_string()),
        ("secure-port", &API_PORT.to_string()),
        ("tls-cert-file", IDENTITY_FILE),
        ("tls-private-key-file", IDENTITY_FILE),
        ("client-ca-file", AUTHORITY_FILE),
        ("etcd-servers", &format!("https://127.0.0.1:{CLIENT_PORT}")),
        ("etcd-prefix", ETCD_PREFIX),
        ("etcd-cafile", "etcd-ca.pem"),
        ("etcd-certfile", "etcd.pem"),
        ("etcd-keyfile", "etcd.pem"),
        // The curator compacts all of etcd. With 0, the API server's caches would not hear of that.
        ("etcd-compaction-interval", "876000h"),
        ("encryption-provider-config", "encryption.json"),
        ("authentication-config", "authentication.json"),
        ("authorization-mode", "Node,RBAC"),
        ("enable-admission-plugins", "NodeRestriction"),
        ("allow-privileged", "true"),
        ("profiling", "false"),
        ("service-cluster-ip-range", &inputs.settings.service_range.to_string()),
        // Not the cluster's domain, whose change would then void every token.
        ("service-account-issuer", "https://kubernetes.default.svc"),
        ("service-account-key-file", "tokens.pub"),
        ("service-account-signing-key-file", "tokens.pem"),
        ("kubelet-certificate-authority", AUTHORITY_FILE),
        ("kubelet-client-certificate", "kubelets.pem"),
        ("kubelet-client-key", "kubelets.pem"),
        // A kubelet's certificate always names its id.
        ("kubelet-preferred-address-types", "Hostname"),
        ("proxy-client-cert-file", "front-proxy.pem"),
        ("proxy-client-key-file", "front-proxy.pem"),
        ("requestheader-client-ca-file", "front-proxy-ca.pem"),
        ("requestheader-allowed-names", PROXY_USER),
        ("requestheader-username-headers", "X-Remote-User"),
        ("requestheader-group-headers", "X-Remote-Group"),
        ("requestheader-extra-headers-prefix", "X-Remote-Extra-"),
        // Or open watches hold it until it is killed.
        ("shutdown-send-retry-after", "true"),
    ];
    let audit = [
        ("audit-policy-file", "audit.json"),
        ("audit-log-path", "audit/audit.log"),
        ("audit-log-maxsize", "20"),
        ("audit-log-maxbackup", "9"),
        ("audit-log-compress", "true"),
    ];
    let flags = [&flags[..], if inputs.settings.audit_log { &audit } else { &[] }].concat();
    let open_paths = ["/healthz", "/livez", "/readyz"].map(|path| json!({"path": path}));
    let authentication = json!({
        "apiVersion": "apiserver.config.k8s.io/v1beta1",
        "kind": "AuthenticationConfiguration",
        "anonymous": {"enabled": true, "conditions": open_paths},
        "jwt": Vec::from_iter(oidc::authenticator(&inputs.settings.flags)),
    });
    let key = json!({"name": "first", "secret": BASE64_STANDARD.encode(&keys.secrets_key)});
    let encryption = json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{"secretbox": {"keys": [key]}}]}],
    });
    let mut program =
        (inputs.identified(inputs.upstream("kube-apiserver", &flags), "api").after(etcd::SERVICE))
            .setting("authentication.json", authentication)
            .setting("admission.json", admission(inputs.settings.pod_security))
            .setting("audit.json", audit_policy())
            .setting("encryption.json", encryption)
            .setting("tokens.pem", &keys.token_key)
            .setting("tokens.pub", pki::token_public_key(keys)?)
            .setting("front-proxy-ca.pem", &keys.proxy_authority)
            .setting("etcd-ca.pem", inputs.identity("etcd-authority"))
            .file("etcd.pem", inputs.identity("etcd"))
            .file("kubelets.pem", inputs.identity("kubelets"))
            .file("front-proxy.pem", inputs.identity("front-proxy"));
    program.spec.command.retain(|word| !word.starts_with(&format!("--{}", oidc::FLAG_PREFIX)));
    if oidc::authenticator(&inputs.settings.flags).is_some() {
        program = inputs.trusting(program);
    }
    // Each check is a new process and a TLS handshake. And an API server that is restarted for being slow gets slower.
    let (exec, interval) = (Some(Program::own(&["ready"]).spec.command), Some(Span::seconds(30)));
    program.spec.health = Some(Health { exec, interval, timeout: Some(Span::seconds(90)), ..patient() });
    program.spec.stop_timeout = Some(Span::seconds(20));
    Ok(program)
}

/// Talks only to its own node's API server, which is never of an older version than itself.
fn elected(inputs: &Inputs, name: &str, purpose: &str, flags: &[(&str, &str)]) -> Program {
    let common = [
        ("kubeconfig", "kubeconfig"),
        ("authentication-kubeconfig", "kubeconfig"),
        ("authorization-kubeconfig", "kubeconfig"),
        ("bind-address", "127.0.0.1"),
        ("tls-cert-file", IDENTITY_FILE),
        ("tls-private-key-file", IDENTITY_FILE),
        ("profiling", "false"),
        // Each exits when it cannot renew in time, and then has to read the whole cluster again.
        ("leader-elect-lease-duration", "45s"),
        ("leader-elect-renew-deadline", "35s"),
        ("leader-elect-retry-period", "5s"),
    ];
    inputs.client(inputs.upstream(name, &[&common, flags].concat()), purpose, API_PORT).after(SERVICES[0])
}

pub fn programs(inputs: &Inputs, keys: &KubernetesKeys) -> Result<Vec<(&'static str, Program)>> {
    let flags = [
        ("use-service-account-credentials", "true"),
        ("service-account-private-key-file", "tokens.pem"),
        ("root-ca-file", AUTHORITY_FILE),
        ("cluster-signing-cert-file", AUTHORITY_FILE),
        ("cluster-signing-key-file", "ca-key.pem"),
        ("flex-volume-plugin-dir", "volume-plugins"),
        ("service-cluster-ip-range", &inputs.settings.service_range.to_string()),
        ("cluster-cidr", &inputs.settings.pod_range.to_string()),
        // For our own network the curator gives out the subnets, since controllers have no Node.
        ("allocate-node-cidrs", &(!inputs.settings.wireguard).to_string()),
    ];
    let manager = elected(inputs, SERVICES[1], "manager", &flags).listening(10257);
    let manager = manager.setting("tokens.pem", &keys.token_key).setting("ca-key.pem", &keys.authority_key);
    let scheduler = elected(inputs, SERVICES[2], "scheduler", &[]).listening(10259);
    let address = inputs.settings.api_address.map(|address| {
        let program = Program::own(&["api-address", inputs.id, &address.to_string()]).after(SERVICES[0]);
        let mut program = inputs.identified(program, "api-address");
        program.spec.capabilities = ["net_admin", "net_raw"].map(Into::into).into();
        program.file(addresses::LINKS_FILE, json!(inputs.own.links))
    });
    Ok(SERVICES
        .into_iter()
        .zip([api_server(inputs, keys)?, manager, scheduler].into_iter().chain(address))
        .collect())
}
