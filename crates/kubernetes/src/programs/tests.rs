use ashlar_api::v1::{self, Charter, Directory, KubernetesCredentials, Seat};
use ashlar_cluster::curator::kubernetes::pki;
use ashlar_formats::kubernetes::SERVICES;
use ashlar_formats::node_config::services_of;

use super::*;

fn own() -> Own<'static> {
    Own { id: "node-a", address: "10.0.0.1", memory: 8 << 30, ..Own::default() }
}

fn member(roles: &[&str]) -> SavedMembership {
    let purposes = ["api", "manager", "scheduler", "kubelet", "proxy"];
    let identities = purposes.map(|purpose| (purpose.into(), format!("key of {purpose}"))).into();
    SavedMembership {
        assignment: Some(Assignment {
            roles: roles.iter().map(ToString::to_string).collect(),
            seat: Some(Seat { voter: true, ..Seat::default() }),
            charter: Some(Charter { kubernetes: pki::generate().ok(), ..Charter::default() }),
            pod_subnet: 1,
            ..Assignment::default()
        }),
        kubernetes: Some(KubernetesCredentials { identities, ..KubernetesCredentials::default() }),
        ..SavedMembership::default()
    }
}

fn with(saved: &SavedMembership, settings: &[(&str, &str)]) -> SavedMembership {
    let values =
        settings.iter().map(|(key, value)| (format!("kubernetes.{key}"), value.to_string())).collect();
    let mut saved = saved.clone();
    saved.assignment.as_mut().unwrap().settings = Some(v1::Settings { values, trial: None });
    saved
}

fn restarted(before: &SavedMembership, after: &SavedMembership) -> Vec<&'static str> {
    let [before, after] = [before, after].map(|saved| programs(saved, &own()).unwrap());
    let spec = |programs: &Programs, name| programs.get(name).map(|program| program.spec.clone());
    SERVICES.into_iter().filter(|name| spec(&before, *name) != spec(&after, *name)).collect()
}

#[test]
fn only_a_worker_has_a_kubelet_and_both_roles_have_the_network() {
    let names = |roles: &[&str]| programs(&member(roles), &own()).unwrap().into_keys().collect::<Vec<_>>();
    assert!(names(&[]).is_empty());
    let (controller, worker) = (names(&[KUBERNETES_CONTROLLER]), names(&[WORKER]));
    assert!(!controller.contains(&"kubelet") && !controller.contains(&"containerd"));
    assert!(worker.contains(&"kubelet") && !worker.contains(&"kube-apiserver"));
    assert!(SHARED.iter().all(|name| controller.contains(name) && worker.contains(name)));
    let addresses = [("api_address", "10.0.0.9"), ("load_balancer_range", "10.0.0.10")];
    let all = programs(&with(&member(&[KUBERNETES_CONTROLLER, WORKER]), &addresses), &own()).unwrap();
    assert_eq!(all.len(), SERVICES.len());
}

#[test]
fn init_takes_the_worker_and_its_network_waits_on_no_kubelet() {
    let programs = programs(&member(&[WORKER]), &own()).unwrap();
    let [_, (name, role)] = roles(&programs);
    let services = services_of(&[(name.into(), role.unwrap())].into(), &[name.into()]).unwrap();
    let is_network = |name: &str| SHARED.contains(&name) || name.starts_with("kube-dns");
    for (name, spec) in services.iter().filter(|(name, _)| is_network(name)) {
        assert!(spec.after.iter().all(|other| is_network(other)), "{name}");
    }
}

#[test]
fn a_change_restarts_only_what_reads_it() {
    let saved = member(&[KUBERNETES_CONTROLLER, WORKER]);
    for (setting, expected) in [
        (("label_patterns", "*"), &[][..]),
        (("flags.kubelet.max-pods", "200"), &["kubelet"]),
        (("mirrors.*", "https://mirror.example"), &["containerd"]),
        (("proxy", "http://proxy.example:3128"), &["containerd"]),
        (("pod_security", "restricted"), &["kube-apiserver"]),
        (("domain", "example.test"), &["kubelet", "kube-dns"]),
        (("network", "none"), &["kube-controller-manager", "kube-network", "containerd"]),
    ] {
        assert_eq!(restarted(&saved, &with(&saved, &[setting])), expected, "{setting:?}");
    }
    assert!(!restarted(&member(&[WORKER]), &saved).contains(&"kube-pods"), "that would stop every pod");
    let mut later = saved.clone();
    later.kubernetes.as_mut().unwrap().identities.values_mut().for_each(|pem| *pem += " renewed");
    let other = Entry {
        id: "node-b".into(),
        address: "10.0.0.2".into(),
        controller: true,
        tunnel_key: vec![2; 32],
        pod_subnet: 2,
        ..Entry::default()
    };
    later.directory = Some(Directory { entries: vec![other], ..Directory::default() });
    assert_eq!(restarted(&saved, &later), [""; 0]);
    let later = programs(&later, &own()).unwrap();
    assert_eq!(later["kube-balancer"].files[balancer::SERVERS_FILE], r#"["10.0.0.1:6443","10.0.0.2:6443"]"#);
    assert!(later["kube-network"].files[network::PLAN_FILE].contains("10.244.1.0/24"));
}

#[test]
fn a_node_without_an_address_runs_what_it_ran_with_its_last() {
    let (mut saved, offline) = (member(&[KUBERNETES_CONTROLLER, WORKER]), Own { address: "", ..own() });
    assert!(programs(&saved, &offline).unwrap().is_empty());
    let entry = Entry { id: own().id.into(), address: own().address.into(), ..Entry::default() };
    saved.directory = Some(Directory { entries: vec![entry], ..Directory::default() });
    assert!(programs(&saved, &offline).unwrap() == programs(&saved, &own()).unwrap());
}

#[test]
fn the_users_text_stays_text() {
    let password = "a\"\\ ] #'";
    let settings = [
        ("flags.kube-apiserver.profiling", "true --x"),
        ("credentials.docker.io", &format!("me:{password}")),
        ("credentials.proxy:3128", "me:a@b/c"),
        ("proxy", "http://proxy:3128"),
    ];
    let programs = programs(&with(&member(&[KUBERNETES_CONTROLLER, WORKER]), &settings), &own()).unwrap();
    let flags = programs["kube-apiserver"].spec.command.iter().filter(|word| word.starts_with("--profiling"));
    assert_eq!(flags.collect::<Vec<_>>(), ["--profiling=true --x"]);
    let config: toml::Table = programs["containerd"].files["config.toml"].parse().unwrap();
    let auth = &config["plugins"]["io.containerd.grpc.v1.cri"]["registry"]["configs"]["registry-1.docker.io"]
        ["auth"];
    assert!(programs["containerd"].files["variables.json"].contains("\"http://me:a%40b%2Fc@proxy:3128\""));
    assert_eq!(auth["password"].as_str(), Some(password));
    assert!(programs.values().all(|program| !format!("{:?}", program.spec).contains("] #")));
}

#[test]
fn the_reserve_follows_the_machine_and_its_roles() {
    for (roles, gibibytes, expected) in [
        (&[WORKER][..], 8, "512Mi"),
        (&[WORKER], 256, "8448Mi"),
        (&[WORKER, KUBERNETES_CONTROLLER], 8, "1536Mi"),
        (&[WORKER, KUBERNETES_CONTROLLER], 1, "512Mi"),
    ] {
        let programs = programs(&member(roles), &Own { memory: gibibytes << 30, ..own() }).unwrap();
        assert!(programs["kubelet"].files["config.json"].contains(&format!("\"{expected}\"")), "{expected}");
    }
}

#[test]
fn a_worker_guards_its_pods_unless_no_controller_would_let_it_read_the_policies() {
    for (controllers, guards) in [(&[][..], true), (&[false], false), (&[false, true], true)] {
        let entry = |(n, serves_policies): (usize, &bool)| Entry {
            id: format!("node-{n}"),
            address: format!("10.0.1.{n}"),
            controller: true,
            serves_policies: *serves_policies,
            ..Entry::default()
        };
        let entries = controllers.iter().enumerate().map(entry).collect();
        let saved = SavedMembership {
            directory: Some(Directory { entries, ..Directory::default() }),
            ..member(&[WORKER])
        };
        let plan = &programs(&saved, &own()).unwrap()["kube-network"].files[network::PLAN_FILE];
        assert_eq!(serde_json::from_str::<network::Plan>(plan).unwrap().guards_pods, guards);
    }
}
