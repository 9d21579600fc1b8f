//! Kubernetes's quantities, such as "1536Mi", "2G" or "1e9".

/// Rounded up to a whole number. None if it is no quantity, or negative.
pub fn bytes(text: &str) -> Option<u64> {
    let (number, suffix) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position =
        |units: [&str; 6]| Some(i32::try_from(units.iter().position(|unit| *unit == suffix)?).ok()? + 1);
    let (twos, tens) =
        match (position(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]), position(["k", "M", "G", "T", "P", "E"])) {
            (Some(power), _) => (10 * power, 0),
            (_, Some(power)) => (0, 3 * power),
            _ if suffix.is_empty() => (0, 0),
            _ if suffix == "m" => (0, -3),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        };
    let tens = tens.checked_sub(fraction.len().try_into().ok()?)?;
    let (scaled, factor) = (digits.checked_mul(1 << twos)?, 10u128.checked_pow(tens.unsigned_abs())?);
    if tens < 0 { scaled.div_ceil(factor) } else { scaled.checked_mul(factor)? }.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_is_read() {
        for (text, expected) in [
            ("7", 7),
            ("1.5Gi", 3 << 29),
            ("2G", 2_000_000_000),
            ("1e3", 1000),
            ("1001m", 2),
            ("1E", 10u64.pow(18)),
        ] {
            assert_eq!(bytes(text), Some(expected), "{text}");
        }
        assert!(["", "Gi", "-1", "1x", "99Ei"].iter().all(|text| bytes(text).is_none()));
    }

    proptest::proptest! {
        #[test]
        fn no_text_is_fatal(text in "[-+0-9.]{0,45}[a-zA-Z]{0,2}-?[0-9]{0,11}") {
            bytes(&text);
        }
    }
}
