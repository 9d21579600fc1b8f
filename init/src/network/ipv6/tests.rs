//! The DHCPv6 client on a fake clock.

use ashlar_formats::network::Mac;
use proptest::collection::vec;
use proptest::prelude::*;
use tokio::time::Instant;

use super::client::Client;
use super::message::{NOT_ON_LINK, code, decode, encode, kind, option};
use super::router::Want;
use crate::network::clients::{Dice, Event};

struct Trial {
    client: Client,
    start: Instant,
    now: Instant,
    sent: Vec<Vec<u8>>,
}

fn grant(last_byte: u8, valid: u32) -> Vec<u8> {
    let address = [&[0xfd; 15][..], &[last_byte], &valid.to_be_bytes(), &valid.to_be_bytes()].concat();
    option(code::ASSOCIATION, &[&[0, 0, 0, 1][..], &[0; 8], &option(code::ADDRESS, &address)].concat())
}

impl Trial {
    fn new(want: Want) -> Self {
        let now = Instant::now();
        let mut trial =
            Self { client: Client::new(want, Mac([2; 6]), Dice(1), now), start: now, now, sent: vec![] };
        trial.step(Event::CarrierFound);
        trial
    }

    /// Has an address that is valid for 100 s.
    fn bound() -> Self {
        let mut trial = Self::new(Want::Address);
        trial.answer(kind::ADVERTISE, b"one", &[grant(1, 100), option(code::PREFERENCE, &[255])]);
        trial.answer(kind::REPLY, b"one", &[grant(1, 100)]);
        trial
    }

    fn step(&mut self, event: Event<&[u8]>) {
        self.sent.extend(self.client.step(event, self.now));
    }

    /// Waits for the next deadline. Gives the second that it came at, and the last message's type.
    fn wait(&mut self) -> (u64, u8) {
        self.now = self.client.deadline().unwrap_or(self.now);
        self.step(Event::Timer);
        ((self.now - self.start).as_secs(), self.sent.last().unwrap()[0])
    }

    fn answer(&mut self, kind: u8, server: &[u8], more: &[Vec<u8>]) {
        let (_, transaction, asked) = decode(self.sent.last().unwrap()).unwrap();
        let ids = [option(code::CLIENT, asked.get(code::CLIENT).unwrap()), option(code::SERVER, server)];
        self.step(Event::Heard(&encode(kind, transaction, &[&ids, more].concat())));
    }

    fn has_address(&self) -> bool {
        self.client.offer().address.is_some()
    }
}

#[test]
fn the_preferred_server_is_asked() {
    let mut trial = Trial::new(Want::Address);
    for (server, preference) in [(b"one", 1), (b"two", 9), (b"six", 5)] {
        trial.answer(
            kind::ADVERTISE,
            server,
            &[grant(preference, 100), option(code::PREFERENCE, &[preference])],
        );
    }
    assert_eq!(trial.wait().1, kind::REQUEST);
    assert_eq!(decode(&trial.sent[1]).unwrap().2.get(code::SERVER), Some(&b"two"[..]));
}

#[test]
fn an_address_is_renewed_then_rebound_and_held_to_its_end() {
    let mut trial = Trial::bound();
    assert_eq!(trial.wait(), (50, kind::RENEW));
    trial.answer(kind::REPLY, b"one", &[grant(1, 100)]);
    let mut firsts = vec![];
    while trial.has_address() {
        firsts.push(trial.wait());
    }
    firsts.dedup_by_key(|(_, kind)| *kind);
    assert_eq!(firsts, [(100, kind::RENEW), (130, kind::REBIND), (150, kind::SOLICIT)]);
}

#[test]
fn only_a_server_that_names_the_address_takes_it_back() {
    for (reply, kept) in [(vec![], true), (vec![grant(1, 0)], false)] {
        let mut trial = Trial::bound();
        trial.wait();
        trial.answer(kind::REPLY, b"one", &reply);
        assert_eq!((trial.wait().1, trial.has_address()), (kind::SOLICIT, kept));
    }
}

#[test]
fn a_cable_moved_to_another_network_gets_another_address() {
    let mut trial = Trial::bound();
    trial.step(Event::CarrierLost);
    trial.step(Event::CarrierFound);
    assert_eq!((trial.sent.last().unwrap()[0], trial.has_address()), (kind::CONFIRM, true));
    trial.answer(kind::REPLY, b"two", &[option(code::STATUS, &NOT_ON_LINK.to_be_bytes())]);
    assert_eq!((trial.wait().1, trial.has_address()), (kind::SOLICIT, false));
}

#[test]
fn settings_alone_are_refreshed_but_not_too_often() {
    let mut trial = Trial::new(Want::Settings);
    trial.answer(
        kind::REPLY,
        b"one",
        &[option(code::DNS_SERVERS, &[0xfd; 16]), option(code::REFRESH_TIME, &[0; 4])],
    );
    assert_eq!((trial.client.offer().dns.len(), trial.wait()), (1, (600, kind::INFORMATION_REQUEST)));
}

proptest! {
    #[test]
    fn whatever_happens_the_client_neither_spins_nor_gives_up(
        steps in vec((0..7u8, prop_oneof![0..20u32, any::<u32>()], vec(0..6u8, 0..24)), 0..60),
    ) {
        let mut trial = Trial::new(Want::Address);
        for (what, number, noise) in steps {
            match what {
                0 => trial.step(Event::CarrierLost),
                1 => trial.step(Event::CarrierFound),
                2 => trial.answer(kind::ADVERTISE, b"one", &[grant(1, number), noise]),
                3 => trial.answer(kind::REPLY, b"one", &[grant(1, number), noise]),
                4 => trial.answer(kind::REPLY, b"one", &[noise]),
                _ => drop(trial.wait()),
            }
            prop_assert!(trial.client.deadline().is_none_or(|deadline| deadline > trial.now));
        }
        trial.step(Event::CarrierFound);
        for _ in 0..20 {
            if trial.client.offer().activity != Some("bound") {
                trial.wait();
                trial.answer(kind::ADVERTISE, b"one", &[grant(2, 100)]);
                trial.answer(kind::REPLY, b"one", &[grant(2, 100)]);
            }
        }
        prop_assert!(trial.has_address() && trial.client.deadline() > Some(trial.now));
    }
}
