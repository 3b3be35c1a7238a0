//! Lengths that stand in for element counts, such as seconds. The plan counts them in whole
//! millionths, so that its sums are exact and the same everywhere. Saved states depend on this rule.

/// The parts of one unit.
pub(crate) const PARTS: u64 = 1_000_000;

/// The largest length or budget, in units.
pub const MAX_STAND_IN: f64 = 1e12;

/// `length` to the nearest millionth, unless it is negative, too large or no number.
pub fn to_millionths(length: f64) -> Option<u64> {
    (0.0..=MAX_STAND_IN).contains(&length).then(|| (length * PARTS as f64).round() as u64)
}

/// For messages: 2,500,000 is `2.5`.
pub(crate) fn from_millionths(parts: u64) -> String {
    let exact = format!("{}.{:06}", parts / PARTS, parts % PARTS);
    exact.trim_end_matches('0').trim_end_matches('.').into()
}

#[test]
fn decimals_are_exact() {
    let lengths = [-0.0, 4e-7, 0.1, 0.2, 0.3, 0.1 + 0.2, 2.0 / 3.0, 200.0, 1e12];
    let texts = ["0", "0", "0.1", "0.2", "0.3", "0.3", "0.666667", "200", "1000000000000"];
    assert_eq!(lengths.map(|length| from_millionths(to_millionths(length).unwrap())), texts);
    assert_eq!([-1e-9, 1.1e12, f64::INFINITY, f64::NAN].map(to_millionths), [None; 4]);
}
