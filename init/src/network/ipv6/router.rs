//! What router advertisements say besides addresses and routes, which the kernel sees to: whether to use
//! DHCPv6 (RFC 4861, 4.2), and name servers and search domains (RFC 8106).

use std::net::IpAddr;
use std::time::Duration;

use ashlar_formats::network::{MAX_DNS_SERVERS, MAX_SEARCH_DOMAINS};
use tokio::time::Instant;

use crate::network::offer::{Offer, domains, servers};

pub const ADVERTISEMENT: u8 = 134;
/// The kernel fills in the checksum.
pub const SOLICITATION: [u8; 8] = [133, 0, 0, 0, 0, 0, 0, 0];
const SOLICITATIONS: u32 = 3;
const SOLICITATION_PAUSE: Duration = Duration::from_secs(4);
const MANAGED: u8 = 0x80;
const OTHER_SETTINGS: u8 = 0x40;
const DNS_SERVERS: u8 = 25;
const SEARCH_LIST: u8 = 31;

/// Of DHCPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Want {
    Settings,
    Address,
}

/// Does no I/O and reads no clock.
#[derive(Default)]
pub struct Routers {
    /// The most that any router has asked for, so that two that disagree do not make us flap.
    pub dhcp: Option<Want>,
    dns: Vec<(IpAddr, Instant)>,
    search: Vec<(String, Instant)>,
    /// When to ask next, and how often still.
    asking: Option<(Instant, u32)>,
}

impl Routers {
    /// The kernel asks only as a link comes up. We may start later, and routers speak unasked only every
    /// few minutes.
    pub fn ask(&mut self, can_send: bool, now: Instant) {
        self.asking = can_send.then_some((now, SOLICITATIONS));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let ends = self.dns.iter().map(|(_, end)| *end).chain(self.search.iter().map(|(_, end)| *end));
        ends.chain(self.asking.map(|(at, _)| at)).min()
    }

    /// Forgets what has run out. Gives whether to send a solicitation.
    pub fn tick(&mut self, now: Instant) -> bool {
        self.dns.retain(|(_, end)| *end > now);
        self.search.retain(|(_, end)| *end > now);
        let Some((_, left)) = self.asking.take_if(|(at, _)| *at <= now) else { return false };
        self.asking = (left > 1).then(|| (now + SOLICITATION_PAUSE, left - 1));
        true
    }

    pub fn hear(&mut self, packet: &[u8], now: Instant) {
        let Some((&[ADVERTISEMENT, 0, _, _, _, flags, ..], rest)) = packet.split_first_chunk::<16>() else {
            return;
        };
        let Some(options) = options(rest) else { return };
        self.asking = None;
        let asked = [(MANAGED, Want::Address), (OTHER_SETTINGS, Want::Settings)];
        self.dhcp =
            self.dhcp.max(asked.into_iter().find(|(flag, _)| flags & flag != 0).map(|(_, want)| want));
        for (&[kind, _, _, _, lifetime @ ..], value) in options {
            let end = now + Duration::from_secs(u32::from_be_bytes(lifetime).into());
            match kind {
                DNS_SERVERS => renew(&mut self.dns, servers::<16>(value), end, 2 * MAX_DNS_SERVERS),
                SEARCH_LIST => renew(&mut self.search, domains(value), end, MAX_SEARCH_DOMAINS),
                _ => {}
            }
        }
    }

    pub fn offer(&self) -> Offer {
        Offer {
            dns: self.dns.iter().map(|(server, _)| *server).collect(),
            search: self.search.iter().map(|(domain, _)| domain.clone()).collect(),
            ..Offer::default()
        }
    }
}

/// Each option's first eight bytes, and the rest of it. One of a wrong length spoils the whole packet.
fn options(mut bytes: &[u8]) -> Option<Vec<(&[u8; 8], &[u8])>> {
    let mut options = Vec::new();
    while !bytes.is_empty() {
        let (option, rest) = bytes.split_at_checked(8 * usize::from(*bytes.get(1)?))?;
        options.push(option.split_first_chunk()?);
        bytes = rest;
    }
    Some(options)
}

fn renew<T: PartialEq>(list: &mut Vec<(T, Instant)>, items: Vec<T>, end: Instant, most: usize) {
    for item in items {
        match list.iter().position(|(known, _)| *known == item) {
            Some(at) => list[at].1 = end,
            None if list.len() < most => list.push((item, end)),
            None => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn advertisement(flags: u8, options: &[&[u8]]) -> Vec<u8> {
        [&[ADVERTISEMENT, 0, 0, 0, 64, flags][..], &[0; 10], &options.concat()].concat()
    }

    #[test]
    fn names_last_as_long_as_the_router_says() {
        let (mut routers, start) = (Routers::default(), Instant::now());
        let server = |seconds| [&[DNS_SERVERS, 3, 0, 0, 0, 0, 0, seconds][..], &[0xfd; 16]].concat();
        let domain = [&[SEARCH_LIST, 2, 0, 0, 0, 0, 0, 30][..], b"\x04test\0\0\0"].concat();
        routers.hear(&advertisement(MANAGED, &[&server(60), &domain]), start);
        assert_eq!(
            (routers.offer().dns, routers.offer().search),
            (vec![[0xfd_u8; 16].into()], vec!["test".into()])
        );

        let later = routers.deadline().unwrap();
        routers.tick(later);
        assert_eq!(
            (later - start, routers.offer().dns.len(), routers.offer().search.len()),
            (Duration::from_secs(30), 1, 0)
        );
        routers.hear(&advertisement(0, &[&server(0)]), later);
        routers.tick(later);
        assert_eq!((routers.offer(), routers.dhcp), (Offer::default(), Some(Want::Address)));
    }

    #[test]
    fn a_link_without_routers_is_asked_three_times() {
        let mut routers = Routers::default();
        routers.ask(true, Instant::now());
        let asked = std::iter::from_fn(|| routers.deadline().map(|at| routers.tick(at)));
        assert_eq!(asked.collect::<Vec<_>>(), [true; 3]);
    }

    proptest! {
        #[test]
        fn no_flood_grows_the_lists(packets in vec((prop_oneof![Just(25), Just(31), 0..40u8], 0..5u8, any::<[u8; 22]>()), 0..60)) {
            let mut routers = Routers::default();
            for (kind, length, value) in packets {
                routers.hear(&advertisement(0, &[&[kind, length], &value]), Instant::now());
            }
            prop_assert!(routers.dns.len() <= 2 * MAX_DNS_SERVERS && routers.search.len() <= MAX_SEARCH_DOMAINS);
        }
    }
}
