//! The names that Kubernetes's DNS specification gives to Services and their endpoints, and those that CoreDNS adds.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use serde_json::Value;
use simple_dns::rdata::{CNAME, NS, OPT, PTR, RData, SOA, SRV, TXT};
use simple_dns::{CLASS, Name, OPCODE, Packet, PacketFlag, RCODE, ResourceRecord, TYPE};

use super::{ADDRESS, PORT};
use crate::client::{Listed, items, text};

const TTL: u32 = 5;
/// Of Kubernetes's DNS specification.
const SCHEMA_VERSION: &str = "1.1.0";
const LARGEST_QUERY: u16 = 1232;

/// "_NAME._PROTOCOL" if it has a name, and the number.
type Ports = Vec<(Option<String>, u16)>;

#[derive(PartialEq)]
pub struct Service {
    /// None for a headless one.
    addresses: Vec<IpAddr>,
    alias: String,
    ports: Ports,
}

#[derive(PartialEq)]
pub struct Slice {
    service: String,
    /// Those that are ready, each with its host name.
    endpoints: Vec<(String, IpAddr)>,
    ports: Ports,
}

fn ports(list: &[Value]) -> Ports {
    let port = |port: &Value| {
        let name = Some(text(port, "/name")).filter(|name| !name.is_empty());
        let label = name.map(|name| format!("_{name}._{}", text(port, "/protocol").to_ascii_lowercase()));
        Some((label, port["port"].as_u64()?.try_into().ok()?))
    };
    list.iter().filter_map(port).collect()
}

impl Service {
    pub fn of(object: &Value) -> Self {
        let is_alias = text(object, "/spec/type") == "ExternalName";
        Self {
            addresses: items(object, "/spec/clusterIPs")
                .iter()
                .filter_map(|it| it.as_str()?.parse().ok())
                .collect(),
            alias: if is_alias { text(object, "/spec/externalName").into() } else { String::new() },
            ports: ports(items(object, "/spec/ports")),
        }
    }
}

impl Slice {
    pub fn of(object: &Value) -> Self {
        let endpoint = |endpoint: &Value| {
            let address =
                Some(text(endpoint, "/addresses/0")).filter(|_| endpoint["conditions"]["ready"] != false)?;
            let name =
                endpoint["hostname"].as_str().map_or_else(|| address.replace(['.', ':'], "-"), Into::into);
            Some((name, address.parse().ok()?))
        };
        Self {
            service: text(object, "/metadata/labels/kubernetes.io~1service-name").into(),
            endpoints: items(object, "/endpoints").iter().filter_map(endpoint).collect(),
            ports: ports(items(object, "/ports")),
        }
    }
}

pub struct Zone {
    /// With a dot before it.
    suffix: String,
    /// A name with only names below it is here too. Empty until the API has been heard.
    names: HashMap<String, Vec<RData<'static>>>,
    serial: u32,
}

fn name(text: &str) -> Name<'static> {
    Name::new_unchecked(text).into_owned()
}

pub fn address_record(address: IpAddr) -> RData<'static> {
    match address {
        IpAddr::V4(address) => RData::A(address.into()),
        IpAddr::V6(address) => RData::AAAA(address.into()),
    }
}

pub fn empty_reply(query: &Packet, code: RCODE) -> Packet<'static> {
    let mut reply = Packet::new_reply(query.id());
    reply.questions = query.questions.iter().take(1).map(|question| question.clone().into_owned()).collect();
    reply.set_flags(PacketFlag::RECURSION_AVAILABLE);
    if query.has_flags(PacketFlag::RECURSION_DESIRED) {
        reply.set_flags(PacketFlag::RECURSION_DESIRED);
    }
    *reply.rcode_mut() = code;
    *reply.opt_mut() =
        query.opt().map(|_| OPT { opt_codes: Vec::new(), udp_packet_size: LARGEST_QUERY, version: 0 });
    reply
}

/// An answer with those of a name's `records` that the query's one question asks for.
pub fn reply_with(query: &Packet, records: Vec<RData<'static>>) -> Packet<'static> {
    let (mut reply, question) = (empty_reply(query, RCODE::NoError), &query.questions[0]);
    reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER);
    let records = records
        .into_iter()
        .map(|it| ResourceRecord::new(question.qname.clone().into_owned(), CLASS::IN, TTL, it));
    reply
        .answers
        .extend(records.filter(|it| it.match_qtype(question.qtype) || it.rdata.type_code() == TYPE::CNAME));
    // Most clients take the first.
    let first = usize::from(query.id()).checked_rem(reply.answers.len());
    reply.answers.rotate_left(first.unwrap_or_default());
    reply
}

/// Drops answers until the reply fits in `room`, and marks it so.
pub fn encode(mut reply: Packet, room: u16) -> Option<Vec<u8>> {
    loop {
        let bytes = reply.build_bytes_vec_compressed().ok()?;
        if bytes.len() <= room.max(512).into() || reply.answers.is_empty() {
            return Some(bytes);
        }
        if !std::mem::take(&mut reply.additional_records).is_empty() {
            continue;
        }
        reply.set_flags(PacketFlag::TRUNCATION);
        reply.answers.truncate(reply.answers.len() * 3 / 4);
    }
}

impl Zone {
    pub fn unknown(domain: &str) -> Self {
        Self { suffix: format!(".{domain}"), names: HashMap::new(), serial: 0 }
    }

    pub fn new(domain: &str, services: &Listed<Service>, slices: &Listed<Slice>) -> Self {
        let mut zone = Self::unknown(domain);
        zone.serial = ashlar_cluster::curator::now().try_into().unwrap_or(u32::MAX);
        zone.add_own_names(domain, services.contains_key(&("kube-system".into(), "kube-dns".into())));
        for ((namespace, service), Service { addresses, alias, ports }) in services {
            let own = format!("{service}.{namespace}.svc.{domain}");
            addresses.iter().for_each(|address| zone.add_host(&own, *address, &own, ports));
            if !alias.is_empty() {
                zone.add(&own, RData::CNAME(CNAME(name(alias))));
            }
        }
        for ((namespace, _), Slice { service, endpoints, ports }) in slices {
            let of = services.get(&(namespace.clone(), service.clone()));
            let Some(of) = of.filter(|service| service.alias.is_empty()) else { continue };
            let own = format!("{service}.{namespace}.svc.{domain}");
            for (host, address) in endpoints {
                let host = format!("{host}.{own}");
                if of.addresses.is_empty() {
                    zone.add(&own, address_record(*address));
                    zone.add_host(&host, *address, &own, ports);
                } else {
                    zone.add_host(&host, *address, &host, ports);
                }
            }
        }
        for records in zone.names.values_mut() {
            let count = records.iter().filter(|record| matches!(record, RData::SRV(_))).count();
            for record in records {
                if let RData::SRV(record) = record {
                    record.weight = (100 / count).max(1).try_into().unwrap_or(1);
                }
            }
        }
        zone
    }

    /// Programs look the DNS server up by its usual Service's name.
    fn add_own_names(&mut self, domain: &str, has_service: bool) {
        let server = format!("ns.dns.{domain}");
        self.names
            .insert(domain.into(), vec![RData::SOA(self.start_of_authority()), RData::NS(NS(name(&server)))]);
        self.names.insert(format!("pod.{domain}"), Vec::new());
        self.add(&server, address_record(ADDRESS.into()));
        let version = TXT::new().with_string(SCHEMA_VERSION).unwrap_or_default();
        self.add(&format!("dns-version.{domain}"), RData::TXT(version));
        if !has_service {
            let own = format!("kube-dns.kube-system.svc.{domain}");
            let ports = ["_dns._udp", "_dns-tcp._tcp"].map(|label| (Some(label.into()), PORT));
            self.add_host(&own, ADDRESS.into(), &own, &ports.into());
        }
    }

    fn start_of_authority(&self) -> SOA<'static> {
        let [mname, rname] = ["ns.dns", "hostmaster"].map(|first| name(&format!("{first}{}", self.suffix)));
        SOA { mname, rname, serial: self.serial, refresh: 7200, retry: 1800, expire: 86400, minimum: TTL }
    }

    fn add(&mut self, owner: &str, record: RData<'static>) {
        let records = self.names.entry(owner.into()).or_default();
        if !records.contains(&record) {
            records.push(record);
        }
        let above = owner.match_indices('.').map(|(dot, _)| &owner[dot + 1..]);
        for parent in above.filter(|parent| parent.ends_with(&self.suffix)) {
            self.names.entry(parent.into()).or_default();
        }
    }

    fn add_host(&mut self, host: &str, address: IpAddr, service: &str, ports: &Ports) {
        self.add(host, address_record(address));
        if let IpAddr::V4(address) = address {
            let reversed = Ipv4Addr::from_bits(address.to_bits().swap_bytes());
            self.add(&format!("{reversed}.in-addr.arpa"), RData::PTR(PTR(name(host))));
        }
        for (label, port) in ports {
            let record = RData::SRV(SRV { priority: 0, weight: 0, port: *port, target: name(host) });
            let named = label.as_ref().map(|label| format!("{label}.{service}"));
            [service, host]
                .into_iter()
                .chain(named.as_deref())
                .for_each(|owner| self.add(owner, record.clone()));
        }
    }

    /// The addresses of the hosts that `answers` name.
    fn additions(&self, answers: &[ResourceRecord<'static>]) -> Vec<ResourceRecord<'static>> {
        let mut hosts: Vec<_> = (answers.iter())
            .filter_map(|answer| match &answer.rdata {
                RData::SRV(SRV { target: host, .. }) | RData::NS(NS(host)) => Some(host.to_string()),
                _ => None,
            })
            .collect();
        hosts.sort();
        hosts.dedup();
        let records = hosts
            .iter()
            .flat_map(|host| self.names.get(host).into_iter().flatten().map(move |it| (host, it)));
        let addresses = records.filter(|(_, record)| matches!(record, RData::A(_) | RData::AAAA(_)));
        addresses
            .map(|(host, record)| ResourceRecord::new(name(host), CLASS::IN, TTL, record.clone()))
            .collect()
    }

    /// None if the question is for another server.
    pub fn reply(&self, query: &Packet) -> Option<Packet<'static>> {
        let ([question], OPCODE::StandardQuery) = (&query.questions[..], query.opcode()) else {
            return Some(empty_reply(query, RCODE::NotImplemented));
        };
        let asked = question.qname.to_string().to_ascii_lowercase();
        let inside = asked.strip_suffix(&self.suffix);
        let pod = inside.and_then(|inside| {
            inside.strip_suffix(".pod")?.split('.').next()?.replace('-', ".").parse().ok()
        });
        let mut reply = match self.names.get(&asked).cloned().or(pod.map(|pod| vec![address_record(pod)])) {
            Some(records) => reply_with(query, records),
            None if self.names.is_empty() => return inside.map(|_| empty_reply(query, RCODE::ServerFailure)),
            None => inside.map(|_| empty_reply(query, RCODE::NameError))?,
        };
        reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER);
        reply.additional_records = self.additions(&reply.answers);
        if reply.answers.is_empty() && !asked.ends_with(".arpa") {
            let authority = RData::SOA(self.start_of_authority());
            reply.name_servers.push(ResourceRecord::new(name(&self.suffix[1..]), CLASS::IN, TTL, authority));
        }
        Some(reply)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;
    use simple_dns::Question;

    use super::*;

    fn zone() -> Zone {
        let ports = json!([{"name": "http", "protocol": "TCP", "port": 80}]);
        let service = |name: &str, spec| (("shop".into(), name.into()), Service::of(&json!({"spec": spec})));
        let services = [
            service("web", json!({"clusterIPs": ["10.96.0.9"], "ports": ports})),
            service("db", json!({"clusterIPs": ["None"]})),
            service("many", json!({"clusterIPs": ["None"]})),
            service("out", json!({"type": "ExternalName", "externalName": "example.test"})),
        ];
        let slice = |name: &str, endpoints| {
            let labels = json!({"kubernetes.io/service-name": name});
            let object = json!({"metadata": {"labels": labels}, "endpoints": endpoints, "ports": ports});
            (("shop".into(), format!("{name}-1")), Slice::of(&object))
        };
        let db = json!([
            {"addresses": ["10.244.1.2"], "hostname": "db-0"},
            {"addresses": ["10.244.1.3"], "conditions": {"ready": false}},
        ]);
        let many = (0..100).map(|n| json!({"addresses": [format!("10.244.2.{n}")]})).collect();
        Zone::new("cluster.local", &services.into(), &[slice("db", db), slice("many", many)].into())
    }

    fn query(asked: &str, kind: TYPE) -> Packet<'static> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(name(asked), kind.into(), CLASS::IN.into(), false));
        query
    }

    #[test]
    fn names_are_as_the_specification_has_them() {
        let host = |text: &str| name(&format!("{text}.shop.svc.cluster.local"));
        let a = |text: &str| Some(address_record(text.parse().unwrap()));
        let srv = |text| Some(RData::SRV(SRV { priority: 0, weight: 100, port: 80, target: host(text) }));
        for (asked, kind, expected) in [
            ("WEB.shop.svc.Cluster.Local", TYPE::A, a("10.96.0.9")),
            ("web.shop.svc.cluster.local", TYPE::AAAA, None),
            ("shop.svc.cluster.local", TYPE::A, None),
            ("_http._tcp.web.shop.svc.cluster.local", TYPE::SRV, srv("web")),
            ("9.0.96.10.in-addr.arpa", TYPE::PTR, Some(RData::PTR(PTR(host("web"))))),
            ("db.shop.svc.cluster.local", TYPE::A, a("10.244.1.2")),
            ("db-0.db.shop.svc.cluster.local", TYPE::A, a("10.244.1.2")),
            ("_http._tcp.db.shop.svc.cluster.local", TYPE::SRV, srv("db-0.db")),
            ("10-244-2-5.many.shop.svc.cluster.local", TYPE::A, a("10.244.2.5")),
            ("10-244-7-7.shop.pod.cluster.local", TYPE::A, a("10.244.7.7")),
            ("out.shop.svc.cluster.local", TYPE::A, Some(RData::CNAME(CNAME(name("example.test"))))),
        ] {
            let reply = zone().reply(&query(asked, kind)).unwrap();
            assert_eq!(reply.rcode(), RCODE::NoError, "{asked}");
            assert!(reply.answers.into_iter().map(|record| record.rdata).eq(expected), "{asked}");
        }
    }

    #[test]
    fn a_name_is_denied_only_when_the_cluster_is_known_to_lack_it() {
        let code = |zone: &Zone, asked| zone.reply(&query(asked, TYPE::A)).map(|reply| reply.rcode());
        assert_eq!(code(&zone(), "gone.shop.svc.cluster.local"), Some(RCODE::NameError));
        assert_eq!(
            code(&Zone::unknown("cluster.local"), "web.shop.svc.cluster.local"),
            Some(RCODE::ServerFailure)
        );
        assert_eq!([code(&zone(), "example.test"), code(&zone(), "notcluster.local")], [None, None]);
    }

    #[test]
    fn a_long_reply_is_cut_and_says_so() {
        for (room, is_cut) in [(0, true), (u16::MAX, false)] {
            let bytes =
                encode(zone().reply(&query("many.shop.svc.cluster.local", TYPE::A)).unwrap(), room).unwrap();
            let reply = Packet::parse(&bytes).unwrap();
            assert_eq!(
                [reply.has_flags(PacketFlag::TRUNCATION), reply.answers.len() < 100, bytes.len() <= 512],
                [is_cut; 3]
            );
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_question_gets_its_own_reply_or_none(changes in prop::collection::vec((0..44usize, any::<u8>()), 1..4)) {
            let mut bytes = query("web.shop.svc.cluster.local", TYPE::A).build_bytes_vec().unwrap();
            changes.into_iter().for_each(|(place, byte)| bytes[place] = byte);
            if let Some(reply) = Packet::parse(&bytes).ok().and_then(|query| encode(zone().reply(&query)?, 0)) {
                prop_assert!(reply.len() <= 512 && reply[..2] == bytes[..2]);
            }
        }
    }
}
