//! Kubernetes's part of a cluster's configuration.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

use super::values::{AddressRange, certificates, is_registry, list, range, routable, word};
use super::{PREFIX, SERVICES, oidc};
use crate::network::is_hostname;
use crate::units::Span;

const MAX_KEYS: usize = 128;
const MAX_LENGTH: usize = 4096;
const NODE_PREFIX_LENGTH: u8 = 24;
/// Starts of flags that tie a program to its cluster, or guard its data.
const FIXED_FLAGS: [&str; 8] = [
    "etcd-",
    "encryption-provider-config",
    "service-cluster-ip-range",
    "cluster-cidr",
    "secure-port",
    "hostname-override",
    "kubeconfig",
    "tls-cert-file",
];
/// What a cluster is founded with, and what an empty value gives. They are stored, and not among the defaults,
/// because they could stop the pods of a cluster that has been running without them.
const FOUNDING: [(&str, &str); 3] =
    [("pod_security", "baseline"), ("seccomp", "runtime-default"), ("storage_class", "default")];
const DEFAULTS: [(&str, &str); 18] = [
    ("api_address", ""),
    ("api_names", ""),
    ("audit_log", "metadata"),
    ("load_balancer_range", ""),
    ("no_proxy", ""),
    ("pod_security", "privileged"),
    ("proxy", ""),
    ("seccomp", "unconfined"),
    ("service_proxy", "kube-proxy"),
    ("storage_class", "optional"),
    ("domain", "cluster.local"),
    ("drain_timeout", "5m"),
    ("drift_interval", "30s"),
    ("label_patterns", ""),
    ("mtu", "1420"),
    ("network", "wireguard"),
    ("pod_range", "10.244.0.0/16"),
    ("service_range", "10.96.0.0/16"),
];

#[derive(Clone, PartialEq, Eq)]
pub struct Settings {
    /// What was set, by whole key. Keys of a newer version stay here, and nowhere else.
    given: BTreeMap<String, String>,
    /// Held by one controller at a time, whose API server is ready.
    pub api_address: Option<Ipv4Addr>,
    pub audit_log: bool,
    pub load_balancer_range: Option<AddressRange>,
    /// The level of the Pod Security Standards for a namespace that names none.
    pub pod_security: &'static str,
    /// A pod that names no seccomp profile gets the runtime's.
    pub seccomp: bool,
    /// Otherwise Services are left to another CNI.
    pub kube_proxy: bool,
    /// The class of local volumes is the cluster's default.
    pub default_storage_class: bool,
    /// An http:// or https:// URL, for pulling images.
    pub proxy: Option<String>,
    pub no_proxy: Vec<String>,
    /// More CAs for registries and OIDC issuers, in PEM, by name.
    pub certificates: BTreeMap<String, String>,
    /// More names and addresses for the API servers' certificates.
    pub api_names: Vec<String>,
    pub domain: String,
    pub drain_timeout: Span,
    pub drift_interval: Span,
    pub label_patterns: Vec<String>,
    pub mtu: u16,
    /// Otherwise the pod network is left to another CNI.
    pub wireguard: bool,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    /// By program and flag, without its dashes.
    pub flags: BTreeMap<(String, String), String>,
    /// URLs, by the registry that they stand in for.
    pub mirrors: BTreeMap<String, Vec<String>>,
    /// User and password, by host.
    pub credentials: BTreeMap<String, (String, String)>,
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown().fmt(f)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::stored(&BTreeMap::new())
    }
}

fn is_secret(key: &str) -> bool {
    key.starts_with("kubernetes.credentials.")
}

/// `*` stands for any run of characters.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text.strip_prefix(first).and_then(|text| text.strip_suffix(last));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

impl Settings {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let require = |holds: bool, problem: &str| if holds { Ok(()) } else { Err(problem.to_owned()) };
        let span = || match value.parse::<Span>().map_err(|error| error.to_string())? {
            span if span < Span::seconds(1) => Err("give at least 1s".to_owned()),
            span => Ok(span),
        };
        match key.split_once('.').unwrap_or((key, "")) {
            ("api_address" | "load_balancer_range" | "proxy", "") if value.is_empty() => {}
            ("api_address", "") => {
                let address =
                    value.parse().map_err(|_| "give a free IPv4 address of the controllers' network")?;
                self.api_address = Some(routable(address)?);
            }
            ("audit_log", "") => self.audit_log = word(value, &["metadata", "none"])? != "none",
            ("load_balancer_range", "") => self.load_balancer_range = Some(value.parse()?),
            ("pod_security", "") => {
                self.pod_security = word(value, &["baseline", "restricted", "privileged"])?
            }
            ("seccomp", "") => {
                self.seccomp = word(value, &["runtime-default", "unconfined"])? != "unconfined"
            }
            ("service_proxy", "") => self.kube_proxy = word(value, &["kube-proxy", "none"])? != "none",
            ("storage_class", "") => {
                self.default_storage_class = word(value, &["default", "optional"])? == "default";
            }
            ("proxy", "") => {
                let host = value.strip_prefix("http://").or(value.strip_prefix("https://"));
                let problem = "give http://HOST:PORT; a password goes in kubernetes.credentials.HOST:PORT";
                require(host.is_some_and(|host| is_registry(host.trim_end_matches('/'))), problem)?;
                self.proxy = Some(value.trim_end_matches('/').to_ascii_lowercase());
            }
            ("no_proxy", "") => self.no_proxy = list(value),
            ("certificates", name) => {
                require(!name.is_empty(), "write kubernetes.certificates.NAME, with a name of your choice")?;
                self.certificates.insert(name.into(), certificates(value)?);
            }
            ("api_names", "") => {
                let is_good = |name: &String| is_hostname(name) || name.parse::<IpAddr>().is_ok();
                require(list(value).iter().all(is_good), "give host names and addresses, with commas")?;
                self.api_names = list(value);
            }
            ("domain", "") => {
                require(is_hostname(value), "give a DNS name, such as cluster.local")?;
                self.domain = value.to_ascii_lowercase();
            }
            ("drain_timeout", "") => self.drain_timeout = span()?,
            ("drift_interval", "") => self.drift_interval = span()?,
            ("label_patterns", "") => {
                let is_good = value.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_./*, ".contains(&b));
                require(is_good, "give label names, with commas; * stands for any characters")?;
                self.label_patterns = list(value);
            }
            ("mtu", "") => {
                let mtu = value.parse().ok().filter(|mtu| (576..=9000).contains(mtu));
                self.mtu = mtu.ok_or("give from 576 to 9000: 80 less than the network's own")?;
            }
            ("network", "") => self.wireguard = word(value, &["wireguard", "none"])? != "none",
            ("pod_range", "") => self.pod_range = range(value, 22)?,
            ("service_range", "") => self.service_range = range(value, 28)?,
            ("flags", rest) => {
                let programs = &SERVICES[..5];
                let is_flag = |flag: &str| {
                    flag.starts_with(|c: char| c.is_ascii_lowercase())
                        && flag.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
                };
                let named =
                    rest.split_once('.').filter(|(name, flag)| programs.contains(name) && is_flag(flag));
                let (program, flag) = named.ok_or(format!(
                    "write kubernetes.flags.PROGRAM.FLAG, without the flag's dashes; the programs are {}",
                    programs.join(", ")
                ))?;
                let is_fixed = flag == "config" || FIXED_FLAGS.iter().any(|fixed| flag.starts_with(fixed));
                require(!is_fixed, "the cluster sets this flag itself; leave it out")?;
                self.flags.insert((program.into(), flag.into()), value.into());
            }
            ("mirrors", registry) => {
                require(registry == "*" || is_registry(registry), "name a registry's host, or *")?;
                let is_url = |url: &String| {
                    let rest = url.strip_prefix("https://").or(url.strip_prefix("http://"));
                    rest.and_then(|rest| rest.split('/').next()).is_some_and(is_registry)
                };
                let problem = "give https:// or http:// URLs, with commas; a password goes in kubernetes.credentials.HOST";
                require(list(value).iter().all(is_url), problem)?;
                self.mirrors.insert(registry.into(), list(value));
            }
            ("credentials", host) => {
                require(is_registry(host), "name the host of a registry, a mirror or the proxy")?;
                let (user, password) = value.split_once(':').ok_or("give USER:PASSWORD")?;
                self.credentials.insert(host.into(), (user.into(), password.into()));
            }
            _ => {
                let known = DEFAULTS.map(|(key, _)| key).join(", ");
                return Err(format!(
                    "there is no such setting; after {PREFIX:?} come {known}, flags.PROGRAM.FLAG, \
                     mirrors.REGISTRY, credentials.HOST and certificates.NAME"
                ));
            }
        }
        Ok(())
    }

    /// What a cluster has stored. Keys that are not Kubernetes's are passed over.
    pub fn stored(values: &BTreeMap<String, String>) -> Self {
        let mut settings = Self {
            given: values.clone(),
            api_address: None,
            audit_log: true,
            load_balancer_range: None,
            pod_security: "",
            seccomp: false,
            kube_proxy: true,
            default_storage_class: false,
            proxy: None,
            no_proxy: Vec::new(),
            certificates: BTreeMap::new(),
            api_names: Vec::new(),
            domain: String::new(),
            drain_timeout: Span::seconds(0),
            drift_interval: Span::seconds(0),
            label_patterns: Vec::new(),
            mtu: 0,
            wireguard: true,
            pod_range: Ipv4Net::default(),
            service_range: Ipv4Net::default(),
            flags: BTreeMap::new(),
            mirrors: BTreeMap::new(),
            credentials: BTreeMap::new(),
        };
        settings.given.retain(|key, _| key.starts_with(PREFIX));
        let given = values.iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?, &**value)));
        DEFAULTS.into_iter().chain(given).for_each(|(key, value)| drop(settings.set(key, value)));
        settings
    }

    /// Those of a new cluster.
    pub fn founding() -> Self {
        Self::stored(&FOUNDING.map(|(key, value)| (format!("{PREFIX}{key}"), value.into())).into())
    }

    /// What an operator asks for: all of it, or an error. An empty value takes a key back to a new cluster's.
    pub fn changed(&self, values: &BTreeMap<String, String>) -> Result<Self, String> {
        let mut given = self.given.clone();
        for (key, value) in values {
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            let name = key.strip_prefix(PREFIX).ok_or(format!("{key:?} does not begin with {PREFIX:?}"))?;
            let founding = FOUNDING.iter().find(|(known, _)| *known == name && value.is_empty());
            let value = match founding {
                Some((_, value)) => (*value).to_owned(),
                None if name.starts_with("certificates.") => {
                    Vec::from_iter(value.split_whitespace()).join(" ")
                }
                None => value.to_owned(),
            };
            let value = value.as_str();
            if key.len() + value.len() > MAX_LENGTH || [&*key, value].concat().contains(char::is_control) {
                return Err(format!("a setting is one line of at most {MAX_LENGTH} bytes"));
            }
            let is_known = given.remove(&key).is_some() || DEFAULTS.iter().any(|(known, _)| *known == name);
            if !value.is_empty() {
                Self::default().set(name, value).map_err(|problem| format!("{key}: {problem}"))?;
                given.insert(key, value.into());
            } else if !is_known && !name.contains('.') {
                return Err(format!("there is no setting {key:?}; see `ashlar cluster config get`"));
            }
        }
        let new = Self::stored(&given);
        if given.len() > MAX_KEYS {
            return Err(format!("Kubernetes has at most {MAX_KEYS} settings; unset some"));
        }
        // A cluster may have stored flags that it would refuse today, and must be able to change other settings.
        if new.flags != self.flags {
            oidc::check(&new.flags)?;
        }
        new.check_network().map(|()| new)
    }

    fn check_network(&self) -> Result<(), String> {
        let own = [self.pod_range, self.service_range];
        let api = self.api_address.map(|address| AddressRange { first: address, last: address });
        let is_inside = |range: &AddressRange| own.iter().any(|subnet| range.overlaps(*subnet));
        let problem = if own[0].contains(&own[1]) || own[1].contains(&own[0]) {
            "kubernetes.pod_range and kubernetes.service_range overlap; move one"
        } else if api.iter().chain(&self.load_balancer_range).any(is_inside) {
            "that overlaps kubernetes.pod_range or service_range; give free addresses of the nodes' own network"
        } else if self
            .load_balancer_range
            .zip(self.api_address)
            .is_some_and(|(range, api)| range.contains(api))
        {
            "kubernetes.api_address is in kubernetes.load_balancer_range; move one"
        } else if self.wireguard && !self.kube_proxy {
            "only another CNI can take kube-proxy's place; set kubernetes.network=none too"
        } else {
            return Ok(());
        };
        Err(problem.into())
    }

    /// Whether `address` is one that moves between nodes.
    pub fn is_virtual(&self, address: Ipv4Addr) -> bool {
        self.api_address == Some(address)
            || self.load_balancer_range.is_some_and(|range| range.contains(address))
    }

    /// What was set. Passwords are among it only if asked for.
    pub fn given(&self, with_passwords: bool) -> BTreeMap<String, String> {
        self.given.clone().into_iter().filter(|(key, _)| with_passwords || !is_secret(key)).collect()
    }

    /// Every setting, for people: with the defaults, and without passwords.
    pub fn shown(&self) -> BTreeMap<String, String> {
        let defaults = DEFAULTS.map(|(key, value)| (format!("{PREFIX}{key}"), value.into()));
        let given = self.given.iter().map(|(key, value)| {
            let shown = match key.strip_prefix("kubernetes.certificates.") {
                Some(_) => "(a certificate)",
                None if is_secret(key) => "(hidden)",
                None => value,
            };
            (key.clone(), shown.into())
        });
        defaults.into_iter().chain(given).collect()
    }

    pub fn mirrors_label(&self, key: &str) -> bool {
        self.label_patterns.iter().any(|pattern| matches(pattern, key))
    }

    /// The part of the pod range with this number, counted from 1.
    pub fn pod_subnet(&self, number: u32) -> Option<Ipv4Net> {
        let offset = number.checked_sub(1)?.checked_mul(1 << (32 - NODE_PREFIX_LENGTH))?;
        let first = self.pod_range.network().to_bits().checked_add(offset)?;
        Ipv4Net::new(first.into(), NODE_PREFIX_LENGTH).ok().filter(|subnet| self.pod_range.contains(subnet))
    }
}

#[cfg(test)]
mod tests;
