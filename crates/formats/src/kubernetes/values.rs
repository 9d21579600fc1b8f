//! The kinds of value that Kubernetes's settings have. An error gives the cure.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;

use crate::network::is_hostname;

const LARGEST_RANGE: u32 = 1 << 16;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

pub fn list(value: &str) -> Vec<String> {
    value.split([',', ' ']).filter(|item| !item.is_empty()).map(Into::into).collect()
}

pub fn range(value: &str, longest: u8) -> Result<Ipv4Net, String> {
    let range = value.parse::<Ipv4Net>().ok().filter(|range| (12..=longest).contains(&range.prefix_len()));
    let range = range.ok_or(format!("give an IPv4 range from /12 to /{longest}, such as 10.200.0.0/16"))?;
    let first = routable(range.network())?;
    if range == range.trunc() { Ok(range) } else { Err(format!("the range begins at {first}; write that")) }
}

pub fn is_registry(name: &str) -> bool {
    let (host, port) = name.split_once(':').unwrap_or((name, "443"));
    (is_hostname(host) || host.parse::<Ipv4Addr>().is_ok()) && port.parse::<u16>().is_ok()
}

pub fn routable(address: Ipv4Addr) -> Result<Ipv4Addr, String> {
    if address.is_loopback()
        || address.is_link_local()
        || address.is_unspecified()
        || address.octets()[0] >= 224
    {
        return Err("those addresses cannot be routed; give a private range".into());
    }
    Ok(address)
}

/// The one of `words` that `value` is, in any letter case.
pub fn word(value: &str, words: &[&'static str]) -> Result<&'static str, String> {
    let found = words.iter().copied().find(|word| word.eq_ignore_ascii_case(value));
    found.ok_or_else(|| format!("give {}", words.join(" or ")))
}

/// The certificates in a PEM text whose lines may have been joined, as proper PEM.
pub fn certificates(value: &str) -> Result<String, String> {
    let problem = "give a CA's certificate in PEM, and no key: KEY=- reads it from standard input";
    let mut pem = String::new();
    for block in value.split(BEGIN).skip(1) {
        let body: String = block.split_once(END).ok_or(problem)?.0.split_whitespace().collect();
        // DER begins with a sequence, and a length of two bytes.
        let is_base64 = body.bytes().all(|b| b.is_ascii_alphanumeric() || b"+/=".contains(&b));
        if !is_base64 || !body.starts_with("MII") || !body.len().is_multiple_of(4) {
            return Err(problem.into());
        }
        let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        pem += &format!("{BEGIN}\n{}\n{END}\n", lines.join("\n"));
    }
    if pem.is_empty() || value.contains("PRIVATE KEY") { Err(problem.into()) } else { Ok(pem) }
}

/// Written as "FIRST-LAST", as one address, or as a subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressRange {
    pub first: Ipv4Addr,
    pub last: Ipv4Addr,
}

impl AddressRange {
    pub fn contains(self, address: Ipv4Addr) -> bool {
        (self.first..=self.last).contains(&address)
    }

    pub fn overlaps(self, subnet: Ipv4Net) -> bool {
        self.first <= subnet.broadcast() && subnet.network() <= self.last
    }

    pub fn addresses(self) -> impl Iterator<Item = Ipv4Addr> {
        self.first..=self.last
    }
}

impl FromStr for AddressRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let ends = first.trim().parse().ok().zip(last.trim().parse().ok());
        let of_subnet = || text.parse::<Ipv4Net>().ok().map(|net| (net.network(), net.broadcast()));
        let is_sound = |(first, last): &(Ipv4Addr, Ipv4Addr)| {
            last.to_bits().checked_sub(first.to_bits()).is_some_and(|span| span < LARGEST_RANGE)
        };
        let (first, last) = (ends.or_else(of_subnet).filter(is_sound)).ok_or(format!(
            "give up to {LARGEST_RANGE} IPv4 addresses, such as 192.168.1.200-192.168.1.220"
        ))?;
        Ok(Self { first: routable(first)?, last: routable(last)? })
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
