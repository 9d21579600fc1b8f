//! What the elected controller keeps in Kubernetes: labels, bundles and administrators.

use ashlar_qemu_tests::eventually;
use serde_json::Value;

use crate::site::{Site, list};

const WIDGETS: &str = "
apiVersion: example.test/v1
kind: Widget
metadata: {name: first, namespace: shop}
size: 1
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.test}
spec:
  group: example.test
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - {name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, properties: {size: {type: integer}}}}}
";
const EXTRA: &str =
    "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: extra, namespace: shop}, data: {a: b}}";

pub fn labels(site: &Site, vm: &str) {
    let node = format!("node/{}", site.id(vm));
    let until = |key: &str, value: Option<&str>| {
        let holds = |node: &Value| node.is_object() && node["metadata"]["labels"][key].as_str() == value;
        site.until(&node, &format!("labelled {key}={value:?}"), holds)["metadata"]["labels"].clone()
    };
    until("node-role.kubernetes.io/kubernetes-worker", Some(""));
    site.ok(&format!("label {node} site.example/owner=theirs"));
    site.desk.ok(&format!("cluster label set {vm} site.example/rack=a site.example/owner=ours private=x"));
    site.desk.ok("cluster config set kubernetes.label_patterns=site.example/*");
    let labels = until("site.example/rack", Some("a"));
    assert!(labels["site.example/owner"] == "theirs" && labels["private"].is_null(), "{labels}");
    site.desk
        .until(vm, "a collision", |node| node["problems"].to_string().contains("site.example/owner=theirs"));

    site.desk.ok(&format!("cluster label set {vm} site.example/rack=b"));
    until("site.example/rack", Some("b"));
    site.desk.ok("cluster config set kubernetes.label_patterns=private");
    let labels = until("private", Some("x"));
    assert!(labels["site.example/owner"] == "theirs" && labels["site.example/rack"].is_null(), "{labels}");
    site.desk.ok(&format!("cluster label remove {vm} private"));
    until("private", None);
}

pub fn bundles(site: &Site) {
    let until = |state: &str| {
        eventually(&format!("the bundle to be {state}"), || {
            let bundles = site.desk.json("cluster bundles");
            let found = list(&bundles).iter().find(|it| it["name"] == "widgets" && it["state"] == state)?;
            found["reason"].as_str().map(String::from)
        })
    };
    site.desk.ok("cluster config set kubernetes.drift_interval=3s");
    site.apply("widgets", &[WIDGETS, EXTRA].concat(), "--wait 4m");
    site.ok(r#"patch widget/first --type=merge --patch {"size":2}"#);
    site.ok("delete configmap/extra --wait=false");
    site.until("widget/first", "put back", |widget| widget["size"] == 1);
    site.until("configmap/extra", "put back", Value::is_object);

    site.apply("widgets", WIDGETS, "--drift report --wait 4m");
    assert_eq!(site.ok("get configmap/extra --ignore-not-found"), "");
    site.ok(r#"patch widget/first --type=merge --patch {"size":3}"#);
    assert_eq!(until("drifted"), "Widget shop/first was edited");
    assert_eq!(site.get("widget/first")["size"], 3);

    site.apply("widgets", &WIDGETS.replace("size: 1", "size: large"), "");
    let reason = until("failed");
    assert!(reason.starts_with("all.yaml:2: ") && reason.contains("size"), "{reason}");

    // One file of the folder: the CRD stays, and can be taken up again.
    let (widget, crd) = WIDGETS.split_once("---").unwrap();
    site.apply("widgets", widget, "--wait 4m");
    assert_eq!(site.get("widget/first")["size"], 1);
    site.apply("widgets", WIDGETS, "--wait 4m");
    let made = site.get("widget/first")["metadata"]["uid"].clone();
    site.apply("kinds", crd, "--move --wait 4m");
    until("ready");
    assert_eq!(site.get("widget/first")["metadata"]["uid"], made);

    site.desk.ok("cluster apply widgets --remove --wait 4m");
    site.desk.ok("cluster apply kinds --remove --delete-data --wait 4m");
    site.until("crds", "gone", |all| all["items"].as_array().is_some_and(Vec::is_empty));
    let events = site.desk.ok("cluster events -n 500");
    assert!(
        events.contains("put back in the bundle widgets") && !events.contains("bundle shop:"),
        "{events}"
    );
}

pub fn kubeconfigs(site: &Site) {
    site.desk.ok("node certificate deputy --admin --expires 1h");
    site.desk.ok("cluster kubeconfig --certificate deputy.key --output deputy");
    let may_act = || site.kubectl("--kubeconfig=deputy get secrets").output().unwrap().status.success();
    eventually("the deputy to get in", || may_act().then_some(()));

    let all = site.desk.json("cluster kubeconfig --list");
    let is_deputys = |it: &&Value| it["user"].as_str().unwrap().starts_with("ashlar:deputy:");
    let (its, owners) =
        (list(&all).iter().find(is_deputys).unwrap(), list(&all).iter().find(|it| !is_deputys(it)).unwrap());
    assert!(its["expires"].as_str().unwrap()[..10] < owners["expires"].as_str().unwrap()[..10], "{all}");
    site.desk.ok(&format!("cluster kubeconfig --revoke {}", its["id"].as_str().unwrap()));
    eventually("the deputy to be refused", || (!may_act()).then_some(()));
    site.ok("get secrets");
}
