import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import org.apache.pulsar.client.api.Consumer;
import org.apache.pulsar.client.api.Producer;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.Schema;
import org.apache.pulsar.functions.api.examples.ExclamationFunction;

/** Pulsar's own Functions and connectors, each under its local runner in a process of its own, as docs/functions.md has it. */
public final class Functions extends Checks {
    private static final String EXAMPLES = "org.apache.pulsar.functions.api.examples.";

    private PulsarClient client;

    /** In the configuration, ' stands for ", IN for the check's topic and OUT for its output. */
    private Process run(String kind, String configuration) throws Exception {
        String json = ("{'tenant': 'public', 'namespace': 'default', 'name': '" + name + "', " + configuration + "}")
                .replace("'IN'", "'" + topic() + "'").replace("'OUT'", "'" + topic() + "-out'").replace('\'', '"');
        ProcessBuilder runner = new ProcessBuilder("java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Djava.io.tmpdir=" + System.getProperty("java.io.tmpdir"),
                "-Dorg.apache.logging.log4j.level=INFO", "-cp", System.getProperty("java.class.path"), "org.apache.pulsar.functions.LocalRunner",
                "--brokerServiceUrl", given("STANDALONE_PULSAR"), "--" + kind + "Config", json);
        synchronized (Functions.class) { // a start takes a whole core for seconds
            Process process = runner.redirectErrorStream(true).redirectOutput(log(kind).toFile()).start();
            keep(() -> process.destroyForcibly().waitFor());
            eventually("the " + kind + " has attached", () -> Files.readString(log(kind)).matches("(?s).*(Created producer|Subscribed to topic).*"));
            return process;
        }
    }

    private Path log(String kind) {
        return Path.of(name + "-" + kind + ".log");
    }

    private Process runFunction(String example, String more) throws Exception {
        Path jar = Path.of(ExclamationFunction.class.getProtectionDomain().getCodeSource().getLocation().toURI());
        return run("function", "'runtime': 'JAVA', 'jar': '" + jar + "', 'className': '" + EXAMPLES + example + "', 'inputs': ['IN'], "
                + "'subName': 's', 'subscriptionPosition': 'Earliest', " + more);
    }

    private PulsarClient standalone() throws Exception {
        return client = client == null ? connect("STANDALONE_PULSAR") : client;
    }

    private Producer<String> input() throws Exception {
        return standalone().newProducer(Schema.STRING).topic(topic()).enableBatching(false).create();
    }

    private <T> Consumer<T> output(Schema<T> schema) throws Exception {
        return consumer(standalone(), schema).topic(topic() + "-out").subscribe();
    }

    private void awaitAcks() throws Exception {
        eventually("all is acked", () -> request("STANDALONE_HTTP", "GET", "/admin/v2/persistent/public/default/" + name + "/stats", "")
                .body().replaceAll("\\s", "").contains("\"msgBacklog\":0,"));
    }

    private static List<String> exclaimed(List<String> values) {
        return values.stream().map(value -> value + "!").toList();
    }

    public void functionGoesOnAfterItsRunnerIsKilled() throws Exception {
        Producer<String> input = input();
        Consumer<String> output = output(Schema.STRING);
        Process first = runFunction("ExclamationFunction", "'output': 'OUT'");
        send(input, numbers(0, 50));
        expect(output, exclaimed(numbers(0, 50)));
        awaitAcks();
        first.destroyForcibly().waitFor();
        send(input, numbers(50, 100));
        runFunction("ExclamationFunction", "'output': 'OUT'");
        expect(output, exclaimed(numbers(50, 100)));
    }

    public void effectivelyOnceDropsWhatIsProcessedAgain() throws Exception {
        Producer<String> input = input();
        Consumer<String> output = output(Schema.STRING);
        String topics = "/admin/v2/persistent/public/default/" + name;
        call("STANDALONE_HTTP", "POST", topics + "-out/deduplicationEnabled", "true");
        runFunction("ExclamationFunction", "'output': 'OUT', 'processingGuarantees': 'EFFECTIVELY_ONCE'");
        send(input, numbers(0, 50));
        expect(output, exclaimed(numbers(0, 50)));
        awaitAcks();
        call("STANDALONE_HTTP", "POST", topics + "/subscription/s/resetcursor/0", "");
        send(input, numbers(50, 60));
        expect(output, exclaimed(numbers(50, 60)));
    }

    public void failingFunctionFillsItsDeadLetterTopic() throws Exception {
        Producer<String> input = input();
        Consumer<String> dead = output(Schema.STRING);
        runFunction("ConsistentlyFailingFunction", "'maxMessageRetries': 1, 'deadLetterTopic': 'OUT', 'timeoutMs': 1000");
        input.send("FAIL");
        expect(dead, List.of("FAIL"));
        awaitAcks();
    }

    public void fileSource() throws Exception {
        Path folder = Files.createTempDirectory(name);
        Files.write(folder.resolve("lines.txt"), numbers(0, 100));
        Consumer<byte[]> output = output(Schema.BYTES);
        run("source", "'className': 'org.apache.pulsar.io.file.FileSource', 'topicName': 'OUT', 'configs': {'inputDirectory': '" + folder + "'}");
        for (String line : numbers(0, 100)) {
            same(new String(next(output).getValue(), StandardCharsets.UTF_8), line);
        }
    }

    public void generatingSourceAndPrintingSink() throws Exception {
        String connectors = "'className': 'org.apache.pulsar.io.datagenerator.";
        run("sink", connectors + "DataGeneratorPrintSink', 'inputs': ['IN'], 'sourceSubscriptionPosition': 'Earliest'");
        Process source = run("source", connectors + "DataGeneratorSource', 'topicName': 'IN'");
        eventually("ten people are printed", () -> Files.readString(log("sink")).split("RECV: Person").length > 10);
        source.destroyForcibly().waitFor();
        awaitAcks();
    }
}
