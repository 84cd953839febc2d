//! Each way to a secret's destination, and the servers that are not it.

use super::*;

#[test]
fn the_destination_gets_the_value_by_every_way_in() {
    each_user(|sandbox| {
        let server = Https::start();
        let at = server.address;
        let line = format!(
            "set -e; {CURL} $URL; {CURL} --noproxy '*' $URL; {CURL} --request-target $URL/ {at}
            {CURL} {at}; {CURL} -p {at}; {CURL} --noproxy '*' {at}"
        );
        assert_eq!(run_with(sandbox, &server, &line).ok(), "hello".repeat(6));
        assert_eq!(keys(&server), ["value"; 6].join(" "));

        let server = Https::at("127.0.0.1:0", |_, client| respond(client, "200 OK", "", "hello"));
        let line = format!("set -e; {CURL} $URL; {CURL} {}", server.address);
        assert_eq!(run_with(sandbox, &server, &line).ok(), "hellohello");
        assert_eq!(keys(&server), "value value");
    });
}

#[test]
fn requests_share_one_connection_to_the_server() {
    let (sandbox, server) = (Sandbox::new(None), Https::start());
    run_with(&sandbox, &server, &format!("{CURL} $URL/a $URL/b; {CURL} {}/[1-2]", server.address)).ok();
    let heard = Vec::from_iter(server.take().iter().map(|it| format!("{} {}", it.connection, it.path())));
    assert_eq!(heard, ["0 /a", "0 /b", "1 /1", "1 /2"]);
}
