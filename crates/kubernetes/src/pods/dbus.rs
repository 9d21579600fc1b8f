//! As much of the D-Bus wire format as a kubelet needs from logind: little-endian, with simple header fields.

use std::io::{self, Read};

const METHOD_RETURN: u8 = 2;
const SIGNAL: u8 = 4;
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const REPLY_SERIAL: u8 = 5;
const SIGNATURE: u8 = 8;
const UNIX_FDS: u8 = 9;
const LARGEST_MESSAGE: usize = 64 << 10;

/// A value, or nothing.
pub enum Body<'a> {
    Empty,
    True,
    Text(&'a str),
    /// In a variant.
    Number(u64),
    /// The one that is sent with the message.
    Descriptor,
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub serial: u32,
    pub member: String,
}

fn number_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Each field begins on a multiple of 8 with its code and the signature of its value.
fn member(mut fields: &[u8]) -> Option<String> {
    loop {
        let &[code, _, kind, _] = fields.first_chunk()?;
        let end = match kind {
            b's' | b'o' => 9 + number_at(fields, 4)? as usize,
            b'g' => 6 + usize::from(*fields.get(4)?),
            _ => 8,
        };
        if code == MEMBER {
            return String::from_utf8(fields.get(8..end - 1)?.into()).ok();
        }
        fields = fields.get(end.next_multiple_of(8)..)?;
    }
}

pub fn read_call(stream: &mut impl Read) -> io::Result<Call> {
    let mut head = [0; 16];
    stream.read_exact(&mut head)?;
    let [body, serial, fields] = [4, 8, 12].map(|at| number_at(&head, at).unwrap_or_default());
    let length = (fields as usize).next_multiple_of(8) + body as usize;
    if head[0] != b'l' || length > LARGEST_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut rest = vec![0; length];
    stream.read_exact(&mut rest)?;
    Ok(Call { serial, member: member(&rest).ok_or(io::ErrorKind::InvalidData)? })
}

fn length(bytes: &[u8]) -> [u8; 4] {
    u32::try_from(bytes.len()).unwrap_or(u32::MAX).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&length(text.as_bytes())[..], text.as_bytes(), &[0]].concat()
}

/// `fields` has each one's code, type and value.
fn message(kind: u8, mut fields: Vec<(u8, u8, Vec<u8>)>, body: &Body) -> Vec<u8> {
    let (signature, bytes) = match body {
        Body::Empty => (None, Vec::new()),
        Body::True => (Some(b'b'), 1u32.to_le_bytes().into()),
        Body::Text(text) => (Some(b's'), string(text)),
        Body::Number(number) => (Some(b'v'), [[1, b't', 0, 0, 0, 0, 0, 0], number.to_le_bytes()].concat()),
        Body::Descriptor => {
            fields.push((UNIX_FDS, b'u', 1u32.to_le_bytes().into()));
            (Some(b'h'), vec![0; 4])
        }
    };
    fields.extend(signature.map(|letter| (SIGNATURE, b'g', vec![1, letter, 0])));
    let mut packed = Vec::new();
    for (code, kind, value) in fields {
        packed.resize(packed.len().next_multiple_of(8), 0);
        packed.extend([code, 1, kind, 0].into_iter().chain(value));
    }
    // Nothing answers these, so all can have one serial.
    let mut all =
        [&[b'l', kind, 1, 1][..], &length(&bytes), &1u32.to_le_bytes(), &length(&packed), &packed].concat();
    all.resize(all.len().next_multiple_of(8), 0);
    [all, bytes].concat()
}

pub fn reply(call: &Call, body: &Body) -> Vec<u8> {
    message(METHOD_RETURN, vec![(REPLY_SERIAL, b'u', call.serial.to_le_bytes().into())], body)
}

pub fn signal([path, interface, member]: [&str; 3], body: &Body) -> Vec<u8> {
    let fields = [(PATH, b'o', path), (INTERFACE, b's', interface), (MEMBER, b's', member)];
    message(SIGNAL, fields.map(|(code, kind, text)| (code, kind, string(text))).into(), body)
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_member_is_found_after_other_fields_and_damage_is_survived(path in "[a-z/]{1,20}", place in 0..48usize, byte: u8) {
        let mut bytes = signal([&path, "a.b", "Inhibit"], &Body::Text("x"));
        proptest::prop_assert_eq!(read_call(&mut &bytes[..])?, Call { serial: 1, member: "Inhibit".into() });
        bytes[place] = byte;
        let _ = read_call(&mut &bytes[..]);
    }
}
