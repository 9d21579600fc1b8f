//! Kubernetes on a cluster of VMs. A boot is dear, so one cluster serves many checks.

mod add_ons;
mod customised;
mod download;
mod records;
mod shop;
mod site;
mod standalone;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use ashlar_qemu_tests::{eventually, succeed};
use ashlar_vm::console;
use serde_json::{Value, json};

use self::site::{Site, is_ready, list};

const WORKERS: [&str; 2] = ["test-2", "test-3"];

struct Pod {
    name: String,
    address: String,
    node_address: String,
}

/// The web server on each worker, once both are ready.
fn web_pods(site: &Site) -> [Pod; 2] {
    let are_ready = |pods: &Value| list(&pods["items"]).iter().filter(|pod| is_ready(pod)).count() == 2;
    let pods = site.until("pods --selector=app=web", "ready", are_ready);
    WORKERS.map(|vm| site.id(vm)).map(|id| {
        let pod =
            list(&pods["items"]).iter().find(|pod| is_ready(pod) && pod["spec"]["nodeName"] == id).unwrap();
        let [name, address, node_address] = ["/metadata/name", "/status/podIP", "/status/hostIP"]
            .map(|at| pod.pointer(at).unwrap().as_str().unwrap().into());
        Pod { name, address, node_address }
    })
}

fn create(site: &Site, object: &Value) {
    std::fs::write(site.desk.home.path().join("object.json"), object.to_string()).unwrap();
    site.ok("create --validate=false --filename=object.json");
}

fn pods_work(site: &Site, [near, far]: &[Pod; 2]) {
    assert_eq!(site.ok(&format!("logs {}", near.name)), "started\n");
    assert_eq!(site.sh(&near.name, "cat /config/word /secret/word"), "plainnever-in-the-clear");

    let mut forward =
        site.kubectl(&format!("port-forward {} :80", near.name)).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(forward.stdout.take().unwrap()).lines();
    let url = format!("http://{}/", said.next().unwrap().unwrap().split(' ').nth(2).unwrap());
    let page =
        Command::new("curl").args(["-s", "--noproxy", "*", "--max-time", "60", &url]).output().unwrap();
    forward.kill().and_then(|()| forward.wait()).unwrap();
    assert_eq!(String::from_utf8_lossy(&page.stdout).trim(), near.name);

    assert_eq!(site.sh(&near.name, &format!("wget -qO- {}", far.address)), far.name);
    for target in ["web", "web.shop.svc.test.internal.", &format!("{}:30080", far.node_address)] {
        assert!(site.sh(&near.name, &format!("wget -qO- {target}")).starts_with("web-"), "{target}");
    }
    site.sh(&near.name, &format!("nslookup -type=A each.shop.svc.test.internal | grep -w {}", far.address));
    let host = far.address.replace('.', "-");
    site.sh(
        &near.name,
        &format!("nslookup -type=SRV _http._tcp.each.shop.svc.test.internal | grep '80 {host}.each'"),
    );

    let curl = "cd /var/run/secrets/kubernetes.io/serviceaccount; /usr/bin/curl -s --cacert ca.crt -o /dev/null -w '%{http_code}'";
    let token = r#"-H "Authorization: Bearer $(cat token)""#;
    for (who, path, status) in
        [(token, "api", "200"), (token, "api/v1/secrets", "403"), ("", "api", "401"), ("", "livez", "200")]
    {
        assert_eq!(
            site.sh(&near.name, &format!("{curl} {who} https://kubernetes.default/{path}")),
            status,
            "{path}"
        );
    }
}

fn a_local_volume_mounts_and_a_memory_limit_holds(site: &Site, near: &Pod) {
    let node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [site.id(WORKERS[0])]});
    let (size, modes) = (json!({"storage": "1Mi"}), json!(["ReadWriteOnce"]));
    let container = json!({
        "name": "greedy",
        "image": "example.test/busybox:1",
        "command": ["sh", "-c", "echo local >/volume/note; exec dd if=/dev/zero of=/dev/null bs=200M count=1"],
        "resources": {"limits": {"memory": "48Mi"}},
        "volumeMounts": [{"name": "volume", "mountPath": "/volume"}],
    });
    let volume = json!({
        "capacity": size,
        "accessModes": modes,
        "local": {"path": "/var/shop"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [node]}]}},
    });
    let claim = json!({"storageClassName": "", "accessModes": modes, "resources": {"requests": size}});
    let volumes = json!([{"name": "volume", "persistentVolumeClaim": {"claimName": "greedy"}}]);
    let pod = json!({"restartPolicy": "Never", "containers": [container], "volumes": volumes});
    for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim), ("Pod", pod)] {
        create(
            site,
            &json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "greedy"}, "spec": spec}),
        );
    }
    let ended = site.until("pod/greedy", "failed", |pod| pod["status"]["phase"] == "Failed");
    assert_eq!(ended["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);
    assert_eq!(site.sh(&near.name, "cat /data/note"), "local");
}

fn the_controller_reaches_pods_and_services(site: &Site) {
    assert!(site.ok("get --raw /api/v1/namespaces/shop/services/web:80/proxy/").starts_with("web-"));
    // A server that does not speak TLS is enough to show that the call arrives.
    let hook = json!({
        "name": "web.example.test",
        "clientConfig": {"service": {"namespace": "shop", "name": "web", "port": 80}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["resourcequotas"]}],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    });
    let (version, kind) = ("admissionregistration.k8s.io/v1", "ValidatingWebhookConfiguration");
    create(
        site,
        &json!({"apiVersion": version, "kind": kind, "metadata": {"name": "web"}, "webhooks": [hook]}),
    );
    eventually("the webhook to be called", || {
        let said = site.kubectl("create quota q --dry-run=server").output().unwrap().stderr;
        String::from_utf8_lossy(&said).contains("gave HTTP response to HTTPS client").then_some(())
    });
}

fn kubernetes_is_confined_in_etcd(site: &Site) {
    site.desk.ok("cluster role add test-1 spy");
    let said = eventually("the spy", || {
        Some(console::whole(&site.desk.folder("test-1"))).filter(|it| it.contains("writing: "))
    });
    for line in [
        "secret: k8s:enc:secretbox",
        "reading: Error: etcdserver: permission denied",
        "writing: Error: etcdserver: permission denied",
    ] {
        assert!(said.contains(line), "{line}");
    }
    assert!(!said.contains("never-in-the-clear"));
    site.desk.ok("cluster role remove test-1 spy");
}

fn traffic_flows_without_the_kubelet(site: &Site, [near, far]: &[Pod; 2]) {
    site.desk.ok("cluster role add test-3 killer");
    eventually("the kill", || {
        console::whole(&site.desk.folder("test-3")).contains("[killer] killed").then_some(())
    });
    assert_eq!(site.sh(&near.name, &format!("wget -qO- {}", far.address)), far.name);
    site.sh(&near.name, &format!("until wget -qO- web | grep {}; do :; done", far.name));
    site.desk.ok("cluster role remove test-3 killer");
    assert_eq!(site.sh(&far.name, "cat /data/history"), "started", "the pod was never restarted");
}

#[test]
fn one_machine_runs_pods_with_a_claim_and_a_policy_and_no_registry() {
    let mut site = Site::up_by(site::image("kubernetes", ""), "--nodes 1 --role kubernetes-worker");
    site.patience *= 2;
    site.apply("shop", include_str!("first.yaml"), "--wait 10m");
    ["pod/client", "pod/web"].iter().for_each(|pod| drop(site.until(pod, "ready", is_ready)));
    assert_eq!(site.sh("client", "grep -q 'Seccomp:.2' /proc/1/status; wget -qO- web"), "served");
    site.reached("a pod answers by its Service's name");

    site.sh("web", "dd if=/dev/zero of=/pages/filler bs=1M count=33 2>&1 | grep 'No space'");
    site.desk.fails("cluster role remove test-1 kubernetes-worker", "--give-up-volumes shop/pages");
    let (version, spec) = ("networking.k8s.io/v1", json!({"podSelector": {}}));
    create(
        &site,
        &json!({"apiVersion": version, "kind": "NetworkPolicy", "metadata": {"name": "none"}, "spec": spec}),
    );
    site.sh("client", "timeout 8 wget -qO- web && exit 1; nslookup web.shop.svc.test.internal");
    site.ok("delete networkpolicy/none");
    assert_eq!(site.sh("client", "wget -qO- web"), "served");
    records::kubeconfigs(&site);
}

/// A quarter of an hour of two cores, under emulation.
#[test]
fn long_a_controller_and_two_workers_do_all_that_is_asked() {
    let site = Site::up_with(download::image(), 3);
    assert_eq!(site.get("nodes")["items"], json!([]));
    WORKERS.iter().for_each(|vm| drop(site.desk.ok(&format!("cluster role add {vm} kubernetes-worker"))));
    site.apply("shop", include_str!("workload.yaml"), "--wait 4m");
    let nodes = site
        .until("nodes", "ready", |nodes| list(&nodes["items"]).iter().filter(|it| is_ready(it)).count() == 2);
    assert!(list(&nodes["items"]).len() == 2 && !nodes.to_string().contains(&site.id("test-1")));
    site.reached("the workers are ready");
    let pods = web_pods(&site);
    site.reached("pods run");

    pods_work(&site, &pods);
    the_controller_reaches_pods_and_services(&site);
    site.reached("the network works");
    a_local_volume_mounts_and_a_memory_limit_holds(&site, &pods[0]);
    kubernetes_is_confined_in_etcd(&site);
    records::labels(&site, "test-2");
    records::bundles(&site);
    site.reached("labels and bundles work");
    traffic_flows_without_the_kubelet(&site, &pods);

    site.desk.ok("node reboot --node test-3");
    let has_restarted = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"] != 0;
    site.until(&format!("pod/{}", pods[1].name), "ended", |pod| {
        pod.is_object() && (!is_ready(pod) || has_restarted(pod))
    });
    let pods = web_pods(&site);
    assert_eq!(site.sh(&pods[1].name, "cat /data/history"), "started\nstopped\nstarted");
    site.sh(&pods[0].name, &format!("until wget -qO- -T 3 web | grep {}; do :; done", pods[1].name));
    site.reached("a worker is back from a reboot");

    let gone = site.id("test-2");
    site.desk.ok("cluster role remove test-2 kubernetes-worker");
    site.until("nodes", "only one", |nodes| {
        list(&nodes["items"]).len() == 1 && !nodes.to_string().contains(&gone)
    });
    assert!(site.desk.ok("cluster events").contains(&format!("{gone} is drained")));
    assert_eq!(site.ok(&format!("get pod/{} --ignore-not-found", pods[0].name)), "");
    site.desk.until("test-2", "without roles", |node| node["running_roles"] == json!([]));
    site.reached("a worker has left");
}

#[test]
fn long_two_controllers_serve_together_and_certificates_renew() {
    let site = Site::up(3);
    site.desk.ok("cluster config set certificate_lifetime=10m");
    let began = std::time::Instant::now();
    // Two cores cannot emulate two controllers and a worker at once, so the worker comes after the kill.
    site.desk.ok("cluster role add test-2 consensus-member kubernetes-controller");
    site.desk.ok("cluster role add test-3 consensus-member");
    site.desk.until("test-3", "a voter", |node| node["consensus"] == "voter");
    site.desk.until("test-2", "a controller", |node| {
        node["ready"] == true && list(&node["running_roles"]).len() == 2
    });
    site.desk.ok("cluster kubeconfig --output both");
    succeed(Command::new("mv").args(["both", "kubeconfig"]).current_dir(site.desk.home.path()));
    let [first, second] = ["test-1", "test-2"].map(|vm| format!("test@{}", site.id(vm)));
    site.ok(&format!("--context={first} create namespace together"));
    site.ok(&format!("config use-context {second}"));
    site.until("namespace/together", "seen by the other", Value::is_object);
    site.reached("two controllers serve");

    site.desk.ok("vm kill test-1");
    site.desk.until_ok("cluster role add test-3 kubernetes-worker");
    site.desk.until_ok("cluster label set test-3 after=kill");
    site.desk.until_ok("cluster config set kubernetes.label_patterns=after");
    site.apply("shop", &include_str!("workload.yaml").replace("replicas: 2", "replicas: 1"), "--wait 6m");
    let worker = format!("node/{}", site.id("test-3"));
    site.until(&worker, "labelled", |node| node["metadata"]["labels"]["after"] == "kill");
    let pods = site.until("pods", "ready", |pods| is_ready(&pods["items"][0]));
    let pod = pods["items"][0]["metadata"]["name"].as_str().unwrap();
    site.reached("the second controller has taken over");

    // Past the end of the certificates that the second controller began with, and a renewal of the worker's.
    std::thread::sleep(Duration::from_secs(660).saturating_sub(began.elapsed()));
    let issued =
        |vm| console::whole(&site.desk.folder(vm)).matches("new certificates for Kubernetes").count();
    eventually("renewals", || (issued("test-2") >= 3 && issued("test-3") >= 2).then_some(()));
    site.ok(&format!("delete pod/{pod}"));
    let pods = site.until("pods", "ready again", |pods| is_ready(&pods["items"][0]));
    assert!(
        site.sh(pods["items"][0]["metadata"]["name"].as_str().unwrap(), "wget -qO- web").starts_with("web-")
    );
    assert_eq!(site.desk.json("node status --node test-3")["services"]["kubelet"]["restarts"], 0);
}
