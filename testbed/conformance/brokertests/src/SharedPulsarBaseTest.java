package org.apache.pulsar.broker.service;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import org.apache.pulsar.broker.ServiceConfiguration;
import org.apache.pulsar.client.admin.PulsarAdmin;
import org.apache.pulsar.client.admin.PulsarAdminException;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;
import org.apache.pulsar.common.protocol.schema.SchemaStorage;
import org.testng.annotations.AfterClass;
import org.testng.annotations.AfterMethod;
import org.testng.annotations.BeforeClass;
import org.testng.annotations.BeforeMethod;

/**
 * Stands before Pulsar's class of this name on the class path, and points its subclasses at a broker in another process.
 * It has the members that they are compiled against. Those that would hand out the broker's own objects throw.
 */
public abstract class SharedPulsarBaseTest {
    protected PulsarAdmin admin;
    protected PulsarClient pulsarClient;
    private final List<String> made = new ArrayList<>();

    @BeforeClass(alwaysRun = true)
    public void setupSharedCluster() throws Exception {
        admin = PulsarAdmin.builder().serviceHttpUrl(getWebServiceUrl()).build();
        pulsarClient = newPulsarClient();
    }

    @AfterClass(alwaysRun = true)
    public void closeClients() throws Exception {
        admin.close();
        pulsarClient.shutdown();
    }

    @BeforeMethod(alwaysRun = true)
    public void setupSharedTest() throws Exception {
        createNewNamespace();
    }

    @AfterMethod(alwaysRun = true)
    public void cleanupSharedTest() throws Exception {
        while (!made.isEmpty()) {
            try {
                admin.namespaces().deleteNamespace(made.remove(0), true);
            } catch (PulsarAdminException.NotFoundException deletedByTheTest) {
                continue;
            }
        }
    }

    protected String createNewNamespace() throws Exception {
        String namespace = unique(SharedPulsarCluster.TENANT_NAME + "/ns-");
        admin.namespaces().createNamespace(namespace, Set.of(SharedPulsarCluster.CLUSTER_NAME));
        made.add(namespace);
        return namespace;
    }

    protected String getNamespace() {
        return made.get(0);
    }

    protected String newTopicName() {
        return unique("persistent://" + getNamespace() + "/topic-");
    }

    private static String unique(String prefix) {
        return prefix + Long.toHexString(UUID.randomUUID().getLeastSignificantBits());
    }

    protected String getBrokerServiceUrl() {
        return System.getenv("CHECK_STANDALONE_PULSAR");
    }

    protected String getWebServiceUrl() {
        return System.getenv("CHECK_STANDALONE_HTTP");
    }

    protected PulsarClient newPulsarClient() throws PulsarClientException {
        return PulsarClient.builder().serviceUrl(getBrokerServiceUrl()).build();
    }

    protected ServiceConfiguration getConfig() {
        return SharedPulsarCluster.CONFIGURATION;
    }

    protected SchemaStorage getSchemaStorage() {
        throw SharedPulsarCluster.outOfReach("SchemaStorage");
    }

    protected Optional<Topic> getTopicReference(String topic) {
        throw SharedPulsarCluster.outOfReach("Topic");
    }

    protected CompletableFuture<Optional<Topic>> getTopic(String topic, boolean create) {
        throw SharedPulsarCluster.outOfReach("Topic");
    }

    protected CompletableFuture<Optional<Topic>> getTopicIfExists(String topic) {
        throw SharedPulsarCluster.outOfReach("Topic");
    }
}
