//! Containerd and the kubelet, what they stand on, and the services that their pods use.

use std::collections::BTreeMap;

use ashlar_formats::kubernetes::{GVISOR_LAYER, SANDBOX_IMAGE, Settings};
use ashlar_formats::service::{Health, MAX_STOP_TIMEOUT, Restart};
use ashlar_formats::units::MIB;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{AUTHORITY_FILE, IDENTITY_FILE, Inputs, Program, path, patient};
use crate::client::escaped;
use crate::network::{CNI_CONFIGS, IP};
use crate::pods::machine::{self, CNI_PROGRAMS, SHIM_CGROUP};
use crate::pods::{containerd, gvisor, shutdown};
use crate::{addresses, balancer, dns, volumes};

const METRICS_PORT: u16 = 10247;
/// Containerd looks credentials up by the host that it calls.
const DOCKER_HUB: (&str, &str) = ("docker.io", "registry-1.docker.io");

/// TOML reads JSON's strings and lists, so the user's text goes in as JSON.
fn containerd_config(settings: &Settings, has_gvisor: bool) -> String {
    let cri = r#"plugins."io.containerd.grpc.v1.cri""#;
    let mut text = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[debug]
level = "warn"
[metrics]
address = "127.0.0.1:{METRICS_PORT}"
[{cri}]
sandbox_image = "{SANDBOX_IMAGE}"
netns_mounts_under_state_dir = true
disable_apparmor = true
image_pull_with_sync_fs = true
[{cri}.cni]
bin_dir = "{CNI_PROGRAMS}"
conf_dir = "{CNI_CONFIGS}"
"#
    );
    for (name, program) in
        [("runc", "runc")].into_iter().chain(has_gvisor.then_some((GVISOR_LAYER, gvisor::NAME)))
    {
        text += &format!(
            r#"[{cri}.containerd.runtimes.{name}]
runtime_type = "io.containerd.runc.v2"
[{cri}.containerd.runtimes.{name}.options]
BinaryName = "{program}"
Root = "/run/containerd/{name}"
ShimCgroup = "/{SHIM_CGROUP}"
"#
        );
    }
    for (registry, urls) in &settings.mirrors {
        text += &format!("[{cri}.registry.mirrors.{}]\nendpoint = {}\n", json!(registry), json!(urls));
    }
    let mut credentials = settings.credentials.clone();
    if let Some(login) = credentials.remove(DOCKER_HUB.0) {
        credentials.entry(DOCKER_HUB.1.into()).or_insert(login);
    }
    for (host, (user, password)) in &credentials {
        let [host, user, password] = [host, user, password].map(|text| json!(text));
        text += &format!("[{cri}.registry.configs.{host}.auth]\nusername = {user}\npassword = {password}\n");
    }
    text
}

fn proxy_variables(settings: &Settings) -> BTreeMap<&'static str, String> {
    let Some((scheme, host)) = settings.proxy.as_ref().and_then(|url| url.split_once("://")) else {
        return BTreeMap::new();
    };
    let login = settings
        .credentials
        .get(host)
        .map(|(user, password)| format!("{}:{}@", escaped(user), escaped(password)));
    let url = format!("{scheme}://{}{host}", login.unwrap_or_default());
    let own = [settings.pod_range.to_string(), settings.service_range.to_string(), settings.domain.clone()];
    let direct = [&own[..], &settings.no_proxy].concat().join(",");
    [("HTTP_PROXY", url.clone()), ("HTTPS_PROXY", url), ("NO_PROXY", direct)].into()
}

/// What pods cannot have, so that init, the kubelet and the control plane outlive one that takes all it can.
fn reserved_memory(total: u64, is_controller: bool) -> u64 {
    let for_control_plane = if is_controller { 512 * MIB + total / 16 } else { 0 };
    (256 * MIB + total / 32 + for_control_plane).min(total / 2)
}

fn kubelet(inputs: &Inputs, is_controller: bool) -> Program {
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": AUTHORITY_FILE}},
        "tlsCertFile": IDENTITY_FILE,
        "tlsPrivateKeyFile": IDENTITY_FILE,
        "clusterDNS": [dns::ADDRESS],
        "clusterDomain": inputs.settings.domain,
        "cgroupDriver": "cgroupfs",
        "makeIPTablesUtilChains": false,
        "volumePluginDir": format!("{}/kubelet-plugins/volume/exec", machine::LIBEXEC),
        "systemReserved": {"memory": format!("{}Mi", reserved_memory(inputs.own.memory, is_controller) / MIB)},
        "maxPods": 250,
        "podPidsLimit": 16384,
        "seccompDefault": inputs.settings.seccomp,
        "shutdownGracePeriod": format!("{}s", shutdown::FOR_ALL_PODS.as_secs()),
        "shutdownGracePeriodCriticalPods": format!("{}s", shutdown::FOR_CRITICAL_PODS.as_secs()),
    });
    let flags = [
        ("config", &*path("kubelet", "config.json")),
        ("kubeconfig", &path("kubelet", "kubeconfig")),
        ("hostname-override", inputs.id),
        ("node-ip", &inputs.address.to_string()),
    ];
    let kubelet = inputs.client(inputs.upstream("kubelet", &flags), "kubelet", balancer::PORT);
    let mut kubelet =
        kubelet.setting("config.json", config).privileged().after("kube-images").after("containerd");
    kubelet.spec.env.insert("DBUS_SYSTEM_BUS_ADDRESS".into(), format!("unix:path={}", shutdown::BUS));
    kubelet.spec.health = Some(Health { http: Some("http://127.0.0.1:10248/healthz".into()), ..patient() });
    kubelet
}

fn task(mut program: Program) -> Program {
    program.spec.restart = Restart::OnFailure;
    program
}

fn dns(inputs: &Inputs) -> [(&'static str, Program); 2] {
    let Inputs { settings, own, .. } = inputs;
    let address = format!("{}/32", dns::ADDRESS);
    let mut dns_address =
        task(Program::running([IP, "address", "replace", &address, "dev", "lo", "scope", "link"]));
    dns_address.spec.capabilities.push("net_admin".into());
    let neighbours =
        (!settings.wireguard).then(|| Vec::from_iter(own.links.iter().map(|(_, subnet)| subnet)));
    let dns = Program::own(&["dns", &settings.domain, &settings.pod_range.to_string()]);
    // It reads just what the service proxy does.
    let mut dns = inputs
        .identified(dns, "proxy")
        .after("kube-dns-address")
        .file(dns::NEIGHBOURS_FILE, json!(neighbours));
    dns.spec.capabilities.push("net_bind_service".into());
    [("kube-dns-address", dns_address), ("kube-dns", dns)]
}

pub fn programs(inputs: &Inputs, is_controller: bool) -> Vec<(&'static str, Program)> {
    let Inputs { settings, own, .. } = inputs;
    // Its restart stops every pod, so nothing that can change may be in its spec.
    let needs =
        machine::Needs { id: hex::encode(&Sha256::digest(own.id)[..16]), own_sysctls: own.sysctls.clone() };
    let mut pods = Program::own(&["pods"]).privileged().after("kube-dns").after("kube-balancer");
    pods.spec.stop_timeout = Some(MAX_STOP_TIMEOUT);

    let containerd = (inputs.trusting(Program::own(&["containerd"])).privileged().after("kube-pods"))
        .setting(containerd::CONFIG_FILE, containerd_config(settings, own.has_gvisor))
        .setting(containerd::VARIABLES_FILE, json!(proxy_variables(settings)))
        .listening(METRICS_PORT);

    let mut shutdown = Program::own(&["shutdown"]).privileged().after("kubelet");
    shutdown.spec.after.extend(is_controller.then(|| "kube-apiserver".into()));

    let as_node = |name: &str| inputs.identified(Program::own(&[name, own.id]), "kubelet").privileged();
    let mut all = vec![
        ("kube-pods", pods.file(machine::NEEDS_FILE, json!(needs))),
        ("containerd", containerd),
        ("kube-images", task(Program::own(&["images"]).privileged().after("containerd"))),
        ("kubelet", kubelet(inputs, is_controller)),
        ("kube-shutdown", shutdown),
        ("kube-volumes", as_node("volumes").after("kube-pods").file(volumes::DISKS_FILE, json!(own.disks))),
    ];
    if settings.load_balancer_range.is_some() {
        all.push(("kube-addresses", as_node("addresses").file(addresses::LINKS_FILE, json!(own.links))));
    }
    all.extend(dns(inputs));
    all
}
