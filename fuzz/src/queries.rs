//! The input as a query to the cell's name server. The host here allows the names that start with `a`.

use std::net::SocketAddr;

use execd_net::fuzzing::{Monitor, respond};
use execd_net::{Request, Verdict};
use execd_proto::Channel;

const HEADER: usize = 12;
const MADE_UP: [u8; 4] = [198, 19, 0, 1];

pub fn check(query: &[u8]) {
    let mut asked = Vec::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let response = runtime.block_on(async {
        let (near, far) = Channel::pair().unwrap();
        let monitor = Monitor(near);
        tokio::select! {
            biased;
            response = respond(query, 1, &monitor) => response.unwrap(),
            () = answer(far, &mut asked) => unreachable!(),
        }
    });
    // Two servers must not keep each other answering.
    assert_eq!(response.is_some(), query.len() >= HEADER && query[2] < 0x80);
    let Some(response) = response else { return assert!(asked.is_empty()) };
    assert!(response[..2] == query[..2] && response[2] >= 0x80 && asked.len() <= 1);
    let (question, record) =
        response[HEADER..].split_at(response.len() - HEADER - 16 * usize::from(response[7]));
    assert!(query[HEADER..].starts_with(question) && question.is_empty() == (response[5] == 0));

    for name in &asked {
        assert!(name.bytes().all(|it| it.is_ascii_graphic()));
        let labels = name.split('.').flat_map(|it| [&[it.len() as u8], it.as_bytes()].concat());
        assert!(question[..question.len() - 5].eq_ignore_ascii_case(&Vec::from_iter(labels)), "{name}");
    }
    if let Some(address) = record.last_chunk() {
        assert!(asked.iter().all(|it| it.starts_with('a')));
        assert_eq!(*address, if asked.is_empty() { [127, 0, 0, 1] } else { MADE_UP });
    }
}

async fn answer(channel: Channel, asked: &mut Vec<String>) {
    while let Some(packet) = channel.recv().await.unwrap() {
        let Ok(Request::Resolve(name, 1)) = serde_json::from_slice(&packet.bytes) else {
            panic!("no lookup")
        };
        let verdict: Verdict =
            Ok(Vec::from_iter(name.starts_with('a').then(|| SocketAddr::from((MADE_UP, 0)))));
        channel.try_send(&serde_json::to_vec(&verdict).unwrap()).unwrap();
        asked.push(name);
    }
}
